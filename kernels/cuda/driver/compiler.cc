#include "kernels/cuda/driver/compiler.h"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <system_error>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/codegen/kernel_source.h"

namespace halfpipe::cuda {
namespace {

constexpr size_t kLongestLog = 1500;

// What NVRTC is asked to make.
struct Target {
  int architecture = 0;
  bool is_ptx = false;

  std::string name() const {
    if (is_ptx) return absl::StrCat("compute_", architecture);
    // Only sm_90a has wgmma. Its code runs on every sm_90 GPU, and on no other.
    return absl::StrCat("sm_", architecture, architecture == 90 ? "a" : "");
  }
};

// Machine code if NVRTC knows the architecture. Otherwise PTX for the newest one before it, which
// the driver compiles as it loads the kernel.
Target TargetFor(const Driver& driver, int architecture) {
  int count = 0;
  if (driver.nvrtcGetNumSupportedArchs(&count) != NVRTC_SUCCESS) return {architecture};
  std::vector<int> known(count);
  if (driver.nvrtcGetSupportedArchs(known.data()) != NVRTC_SUCCESS) return {architecture};
  std::erase_if(known, [&](int other) { return other > architecture; });
  if (known.empty()) return {architecture};
  const int newest = std::ranges::max(known);
  return {newest, newest != architecture};
}

// The last four keep IEEE results: no contraction into FMA, no flushing of subnormals, and
// correctly rounded division and square root.
std::vector<std::string> OptionsFor(const Target& target) {
  return {absl::StrCat("--gpu-architecture=", target.name()),
          "--std=c++17",
          "--fmad=false",
          "--ftz=false",
          "--prec-div=true",
          "--prec-sqrt=true"};
}

std::string MemoryKey(const std::string& source, int architecture) {
  return absl::StrCat(architecture, "\n", source);
}

// NVRTC reports no patch level, so the size of its library stands in for one.
std::string VersionOfNvrtc(const Driver& driver) {
  int major = 0;
  int minor = 0;
  driver.nvrtcVersion(&major, &minor);
  Dl_info library = {};
  std::error_code ignored;
  const bool found = dladdr(reinterpret_cast<void*>(driver.nvrtcVersion), &library) != 0;
  return absl::StrCat(major, ".", minor, " ",
                      found ? std::filesystem::file_size(library.dli_fname, ignored) : 0);
}

// All that the result depends on, since a folder outlives releases of Halfpipe and of NVRTC.
std::string FolderKey(const Driver& driver, const std::string& source, const Target& target) {
  std::vector<std::string> parts = OptionsFor(target);
  parts.push_back(VersionOfNvrtc(driver));
  for (const KernelHeader& header : KernelHeaders()) {
    parts.insert(parts.end(), {header.name, header.text});
  }
  parts.push_back(source);
  return absl::StrJoin(parts, std::string(1, '\0'));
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

absl::StatusOr<std::string> RunNvrtc(const Driver& driver, const std::string& source,
                                     const Target& target) {
  nvrtcProgram program = nullptr;
  const auto check = [&](nvrtcResult result) {
    if (result == NVRTC_SUCCESS) return absl::OkStatus();
    return absl::InternalError(absl::StrCat("compiling a kernel for ", target.name(),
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

  const std::vector<std::string> options = OptionsFor(target);
  std::vector<const char*> words(options.size());
  std::ranges::transform(options, words.begin(), [](const auto& word) { return word.c_str(); });
  HP_RETURN_IF_ERROR(
      check(driver.nvrtcCompileProgram(program, static_cast<int>(words.size()), words.data())));

  const auto get_size = target.is_ptx ? driver.nvrtcGetPTXSize : driver.nvrtcGetCUBINSize;
  const auto get = target.is_ptx ? driver.nvrtcGetPTX : driver.nvrtcGetCUBIN;
  size_t size = 0;
  HP_RETURN_IF_ERROR(check(get_size(program, &size)));
  std::string image(size, '\0');
  HP_RETURN_IF_ERROR(check(get(program, image.data())));
  return image;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Cubin>> Compiler::Compile(const std::string& source,
                                                               int architecture) {
  return cache_.GetOrMake(MemoryKey(source, architecture), [&]() -> OnceCache<Cubin>::Result {
    const Target target = TargetFor(driver_, architecture);
    const std::string key = FolderKey(driver_, source, target);
    std::optional<std::string> image = folder_.Read(key);
    if (!image) {
      HP_ASSIGN_OR_RETURN(image, RunNvrtc(driver_, source, target));
      folder_.Write(key, *image);
    }
    return std::make_shared<const Cubin>(Cubin{*std::move(image)});
  });
}

bool Compiler::HasCompiled(const std::string& source, int architecture) const {
  return cache_.Contains(MemoryKey(source, architecture));
}

}  // namespace halfpipe::cuda
