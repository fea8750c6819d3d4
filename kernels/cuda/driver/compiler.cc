#include "kernels/cuda/driver/compiler.h"

#include <array>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/codegen/kernel_source.h"

namespace halfpipe::cuda {
namespace {

constexpr size_t kLongestLog = 1500;

std::string Key(const std::string& source, int architecture) {
  return absl::StrCat(architecture, "\n", source);
}

// Only sm_90a has wgmma. Its code runs on every sm_90 GPU, and on no other.
std::string TargetOf(int architecture) {
  return absl::StrCat("sm_", architecture, architecture == 90 ? "a" : "");
}

std::string LogOf(const Driver& driver, nvrtcProgram program) {
  size_t size = 0;
  if (program == nullptr || driver.nvrtcGetProgramLogSize(program, &size) != NVRTC_SUCCESS) {
    return "";
  }
  std::string log(size, '\0');
  if (size == 0 || driver.nvrtcGetProgramLog(program, log.data()) != NVRTC_SUCCESS) return "";
  log.pop_back();
  return log.substr(0, kLongestLog);
}

OnceCache<Cubin>::Result RunNvrtc(const Driver& driver, const std::string& source,
                                  int architecture) {
  nvrtcProgram program = nullptr;
  const auto check = [&](nvrtcResult result) {
    if (result == NVRTC_SUCCESS) return absl::OkStatus();
    return absl::InternalError(absl::StrCat("compiling a kernel for sm_", architecture,
                                            " failed with ", driver.nvrtcGetErrorString(result),
                                            ": ", LogOf(driver, program)));
  };

  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const KernelHeader& header : KernelHeaders()) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  HP_RETURN_IF_ERROR(
      check(driver.nvrtcCreateProgram(&program, source.c_str(), "kernel.cu",
                                      static_cast<int>(names.size()), texts.data(), names.data())));
  const absl::Cleanup destroy = [&] { driver.nvrtcDestroyProgram(&program); };

  // The last four options keep IEEE results: no contraction into FMA, no flushing of subnormals,
  // and correctly rounded division and square root.
  const std::string target = absl::StrCat("--gpu-architecture=", TargetOf(architecture));
  const std::array options = {target.c_str(), "--std=c++17",     "--fmad=false",
                              "--ftz=false",  "--prec-div=true", "--prec-sqrt=true"};
  HP_RETURN_IF_ERROR(check(driver.nvrtcCompileProgram(program, options.size(), options.data())));

  size_t size = 0;
  HP_RETURN_IF_ERROR(check(driver.nvrtcGetCUBINSize(program, &size)));
  auto cubin = std::make_shared<Cubin>();
  cubin->image.resize(size);
  HP_RETURN_IF_ERROR(check(driver.nvrtcGetCUBIN(program, cubin->image.data())));
  return cubin;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Cubin>> Compiler::Compile(const std::string& source,
                                                               int architecture) {
  return cache_.GetOrMake(Key(source, architecture),
                          [&] { return RunNvrtc(driver_, source, architecture); });
}

bool Compiler::HasCompiled(const std::string& source, int architecture) const {
  return cache_.Contains(Key(source, architecture));
}

}  // namespace halfpipe::cuda
