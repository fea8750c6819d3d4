// The calls of the fake CUDA driver that load and launch kernels.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <limits>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/codegen/kernel_source.h"
#include "kernels/cuda/kernel/abi.h"
#include "kernels/cuda/testing/fake_state.h"
#include "kernels/cuda/testing/grid_runner.h"

namespace halfpipe::cuda::fake {
namespace {

struct Module {
  const kernel::HostKernel* kernel;
};

CUresult cuModuleUnload(CUmodule module) {
  HP_ENTER(Entry::kReleasing);
  return entry.gpu().Destroy(module);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute /*attribute*/, CUfunction function) {
  HP_ENTER();
  *value = 0;
  return entry.gpu().Owns(function) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute /*attribute*/,
                            int /*value*/) {
  HP_ENTER();
  return entry.gpu().Owns(function) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

// The image is the architecture, a space, and the path of a shared object.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  HP_ENTER();
  char* path = nullptr;
  if (std::strtol(static_cast<const char*>(image), &path, 10) != entry.gpu().architecture()) {
    return Reject("a kernel for another architecture");
  }
  void* library = dlopen(path + 1, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return Reject(dlerror());
  ++Shared().counts.modules_loaded;
  entry.gpu().Create(module, new Module{static_cast<kernel::HostKernel*>(dlsym(library, "entry"))});
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  HP_ENTER();
  if (!entry.gpu().Owns(module) || std::strcmp(name, kKernelName) != 0) return CUDA_ERROR_NOT_FOUND;
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  HP_ENTER();
  const auto* module = entry.gpu().Find<Module>(function);
  if (module == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (grid_x == 0 || grid_x > std::numeric_limits<int32_t>::max() ||
      grid_y * grid_z * block_y * block_z != 1 || block_x != kernel::kBlockThreads ||
      shared_bytes != 0 || extra != nullptr) {
    return Reject(absl::StrCat("a launch of ", grid_x, " blocks of ", block_x, " threads"));
  }
  ++Shared().counts.launches;
  const auto* words = static_cast<const kernel::Word*>(parameters[0]);
  const size_t count = module->kernel->parameter_bytes / sizeof *words;
  const std::vector parameter(words, words + count);
  return entry.Enqueue(stream, [=, &gpu = entry.gpu()] {
    if (!gpu.Owns(module)) return Crash(gpu, "a kernel to unload before it had run");
    std::vector<Range> memory;
    for (const auto& [address, allocation] : gpu.memory) {
      const auto begin = static_cast<int64_t>(address);
      if (allocation.usable) memory.push_back({begin, begin + allocation.bytes});
    }
    const char* error = RunGrid(*module->kernel, parameter.data(), grid_x, memory);
    if (error != nullptr) Crash(gpu, absl::StrCat("a kernel with ", error));
  });
}

}  // namespace

void AddFakeKernels(Driver& driver) { HP_CUDA_KERNEL_FUNCTIONS(HP_ADD) }

}  // namespace halfpipe::cuda::fake
