#include "kernels/cuda/driver/driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <string>

#include "absl/strings/str_cat.h"

#define HP_BIND(name) library.Bind(driver.name, HP_SYMBOL(name));

namespace halfpipe::cuda {
namespace {

class Library {
 public:
  explicit Library(const std::string& name) : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (handle_ == nullptr) Fail();
  }

  template <typename Function>
  void Bind(Function*& function, const char* symbol) {
    if (!status_.ok()) return;
    function = reinterpret_cast<Function*>(dlsym(handle_, symbol));
    if (function == nullptr) Fail();
  }

  const absl::Status& status() const { return status_; }

 private:
  void Fail() { status_ = absl::NotFoundError(dlerror()); }

  void* handle_;
  absl::Status status_;
};

// After these the context is gone, or its memory cannot be trusted. They are numbers because older
// toolkits lack some of the names.
constexpr std::array kFatalErrors = {4,   46,  214, 220, 226, 700, 702, 709, 710, 714,
                                     715, 716, 717, 718, 719, 721, 810, 911, 999};

}  // namespace

absl::Status LoadCuda(Driver& driver, const char* library_name) {
  Library library(library_name);
  HP_CUDA_FUNCTIONS(HP_BIND)
  HP_CUDA_KERNEL_FUNCTIONS(HP_BIND)
  HP_CUDA_GRAPH_FUNCTIONS(HP_BIND)
  return library.status();
}

absl::Status LoadNvrtc(Driver& driver) {
  Library library(absl::StrCat("libnvrtc.so.", CUDA_VERSION / 1000));
  HP_NVRTC_FUNCTIONS(HP_BIND)
  return library.status();
}

absl::Status LoadCublas(Driver& driver) {
  Library library(absl::StrCat("libcublasLt.so.", CUBLAS_VER_MAJOR));
  HP_CUBLAS_FUNCTIONS(HP_BIND)
  return library.status();
}

absl::Status ToStatus(const Driver& driver, CUresult result, absl::string_view action) {
  if (result == CUDA_SUCCESS) return absl::OkStatus();
  const char* name = nullptr;
  if (driver.cuGetErrorName(result, &name) != CUDA_SUCCESS) name = "error";
  const std::string message = absl::StrCat(action, " failed with ", name, " (", result, ")");
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return absl::ResourceExhaustedError(message);
  if (std::ranges::count(kFatalErrors, static_cast<int>(result)) > 0) {
    return absl::UnavailableError(message);
  }
  return absl::InternalError(message);
}

absl::Status ToStatus(const Driver& driver, cublasStatus_t result, absl::string_view action) {
  if (result == CUBLAS_STATUS_SUCCESS) return absl::OkStatus();
  const std::string message =
      absl::StrCat(action, " failed with ", driver.cublasLtGetStatusName(result));
  if (result == CUBLAS_STATUS_ALLOC_FAILED) return absl::ResourceExhaustedError(message);
  if (result == CUBLAS_STATUS_NOT_SUPPORTED || result == CUBLAS_STATUS_ARCH_MISMATCH) {
    return absl::UnimplementedError(message);
  }
  return absl::InternalError(message);
}

}  // namespace halfpipe::cuda
