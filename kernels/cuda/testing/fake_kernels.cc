// The calls of the fake CUDA driver that load and launch kernels, and describe tensors for them.
#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/cuda/kernel/abi.h"
#include "kernels/cuda/testing/fake_state.h"
#include "kernels/cuda/testing/ptx/tensor_map.h"

namespace halfpipe::cuda::fake {
namespace {

// What a block may have unless its kernel opts in to more.
constexpr int kDefaultSharedBytes = 48 << 10;

struct Module {
  const ptx::Signature& signature() const { return ptx::SignatureOf(*program); }

  std::shared_ptr<const ptx::Program> program;
  int max_dynamic_shared_bytes = 0;
};

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const std::string_view text = static_cast<const char*>(image);
  const auto program = ptx::Translate(text);
  HP_ENTER();
  if (!program.ok()) return Reject(absl::StrCat("a kernel with ", program.status().message()));
  const ptx::Signature& signature = ptx::SignatureOf(**program);
  const int architecture = entry.gpu().architecture();
  // The driver compiles PTX for a later GPU too.
  const bool is_portable = !text.ends_with(kCubinSuffix) && !signature.architecture_specific;
  if (is_portable ? signature.architecture > architecture
                  : signature.architecture != architecture) {
    return Reject("a kernel for another architecture");
  }
  if (signature.static_shared_bytes > kDefaultSharedBytes ||
      (!signature.parameters.empty() &&
       signature.parameters.back().end > kernel::kMaxParameterBytes)) {
    return Reject("a kernel with too much static shared memory, or too many parameters");
  }
  ++Shared().counts.modules_loaded;
  entry.gpu().Create(module,
                     new Module{*program, kDefaultSharedBytes - signature.static_shared_bytes});
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  HP_ENTER(Entry::kReleasing);
  return entry.gpu().Destroy(module);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  HP_ENTER();
  const auto* found = entry.gpu().Find<Module>(module);
  if (found == nullptr || found->signature().name != name) return CUDA_ERROR_NOT_FOUND;
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  HP_ENTER();
  const auto* module = entry.gpu().Find<Module>(function);
  if (module == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (attribute != CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) return Reject("an unknown attribute");
  *value = module->signature().static_shared_bytes;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  HP_ENTER();
  auto* module = entry.gpu().Find<Module>(function);
  if (module == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    return Reject("an unknown attribute");
  }
  if (value + module->signature().static_shared_bytes > entry.gpu().block_shared_bytes()) {
    return Reject("a limit on shared memory beyond the GPU's");
  }
  module->max_dynamic_shared_bytes = value;
  return CUDA_SUCCESS;
}

void RunKernel(FakeGpu& gpu, const ptx::Program& program, ptx::Launch launch) {
  State& state = Shared();
  if (state.faults.skips_kernels) return;
  std::vector<ptx::Range> memory;
  for (const auto& [address, allocation] : gpu.memory) {
    if (allocation.usable) memory.push_back({address, address + allocation.bytes});
  }
  launch.memory = memory;
  const absl::Status status = ptx::Run(program, launch, state.counts.bank_conflicts);
  if (status.ok()) return;
  state.counts.kernel_error = std::string(status.message());
  if (state.faults.planted.right.empty()) Reject(absl::StrCat("a kernel with ", status.message()));
  gpu.poison = CUDA_ERROR_ILLEGAL_ADDRESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  HP_ENTER();
  const auto* module = entry.gpu().Find<Module>(function);
  if (module == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  const ptx::Signature& signature = module->signature();
  const ptx::Launch launch = {grid_x, static_cast<int>(block_x), static_cast<int>(shared_bytes)};
  if (grid_x == 0 || grid_x > std::numeric_limits<int32_t>::max() ||
      grid_y * grid_z * block_y * block_z != 1 || launch.threads < signature.min_threads ||
      launch.threads > signature.max_threads ||
      std::cmp_greater(shared_bytes, module->max_dynamic_shared_bytes) || extra != nullptr) {
    return Reject(absl::StrCat("a launch of ", grid_x, " blocks of ", block_x, " threads and ",
                               shared_bytes, " shared bytes"));
  }
  ++Shared().counts.launches;
  if (Shared().faults.has_slow_kernels) entry.Enqueue(stream, [] {});
  std::vector<std::byte> bytes;
  for (const ptx::Range& range : signature.parameters) {
    bytes.resize(range.end);
    std::memcpy(&bytes[range.begin], *parameters++, range.end - range.begin);
  }
  std::vector<CUdeviceptr> words(bytes.size() / sizeof(CUdeviceptr));
  std::ranges::copy_n(bytes.begin(), std::ssize(words) * int64_t{sizeof(CUdeviceptr)},
                      std::as_writable_bytes(std::span(words)).begin());
  entry.gpu().CountUser(words);
  return entry.Enqueue(stream, [=, &gpu = entry.gpu()] {
    if (!gpu.Owns(module)) return Crash(gpu, "a kernel to unload before it had run");
    ptx::Launch with_parameters = launch;
    with_parameters.parameters = bytes;
    RunKernel(gpu, *module->program, with_parameters);
  });
}

// Zero for a type that the fake does not know.
int ElementBytes(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8:
      return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
      return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT32:
    case CU_TENSOR_MAP_DATA_TYPE_INT32:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32:
      return 4;
    default:
      return 0;
  }
}

// The limits are those that cuda.h gives.
CUresult cuTensorMapEncodeTiled(CUtensorMap* target, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill fill) {
  HP_ENTER();
  if (entry.gpu().architecture() < 90) return Reject("a tensor map before sm_90");
  ptx::TensorMap map = {.rank = static_cast<uint8_t>(rank),
                        .element_bytes = static_cast<uint8_t>(ElementBytes(type)),
                        .swizzle_bytes = static_cast<uint8_t>(swizzle == 0 ? 0 : 16 << swizzle),
                        .address = std::bit_cast<uint64_t>(address)};
  if (rank == 0 || rank > ptx::TensorMap::kMaxRank) return Reject("a tensor map of a wrong rank");
  if (std::bit_cast<uintptr_t>(target) % 64 != 0 || map.address % 16 != 0) {
    return Reject("a tensor map, or its tensor, at a misaligned address");
  }
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    if (sizes[axis] == 0 || sizes[axis] > uint64_t{1} << 32 || box[axis] == 0 || box[axis] > 256) {
      return Reject("a tensor map with a size or a box out of range");
    }
    if (axis > 0 && (strides[axis - 1] % 16 != 0 || strides[axis - 1] >= uint64_t{1} << 40)) {
      return Reject("a tensor map with a stride that is misaligned or out of range");
    }
    if (steps[axis] != 1) return Reject("a tensor map with steps, which the fake does not know");
    map.sizes[axis] = sizes[axis];
    map.strides[axis] = axis == 0 ? map.element_bytes : strides[axis - 1];
    map.box[axis] = static_cast<uint16_t>(box[axis]);
  }
  const cuuint32_t row_bytes = box[0] * map.element_bytes;
  if (row_bytes % 16 != 0 || (map.swizzle_bytes != 0 && row_bytes > map.swizzle_bytes)) {
    return Reject("a tensor map whose box has rows of a wrong size");
  }
  if (map.element_bytes == 0 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      swizzle > CU_TENSOR_MAP_SWIZZLE_128B || row_bytes < map.swizzle_bytes ||
      fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) {
    return Reject("a tensor map of a kind that the fake does not know");
  }
  static_assert(sizeof map <= sizeof *target);
  *target = {};
  std::memcpy(target, &map, sizeof map);
  return CUDA_SUCCESS;
}

}  // namespace

size_t ParameterBytes(CUfunction function) {
  const auto& parameters = reinterpret_cast<const Module*>(function)->signature().parameters;
  return parameters.empty() ? 0 : parameters.back().end;
}

void AddFakeKernels(Driver& driver) { HP_CUDA_KERNEL_FUNCTIONS(HP_ADD) }

}  // namespace halfpipe::cuda::fake
