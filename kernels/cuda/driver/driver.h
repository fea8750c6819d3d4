// Every call that Halfpipe makes into CUDA, as one table. Tests fill it with a fake.
#pragma once

#include <cublasLt.h>
#include <cuda.h>
#include <nvrtc.h>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

// cuda.h defines some of these names as macros for versioned symbols, such as cuMemGetInfo_v2. The
// table's members and their uses are renamed alike.
#define HP_CUDA_FUNCTIONS(X)   \
  X(cuInit)                    \
  X(cuDriverGetVersion)        \
  X(cuGetErrorName)            \
  X(cuDeviceGetCount)          \
  X(cuDeviceGet)               \
  X(cuDeviceGetName)           \
  X(cuDeviceGetAttribute)      \
  X(cuDevicePrimaryCtxRetain)  \
  X(cuDevicePrimaryCtxRelease) \
  X(cuCtxPushCurrent)          \
  X(cuCtxPopCurrent)           \
  X(cuMemGetInfo)              \
  X(cuMemPoolCreate)           \
  X(cuMemPoolSetAttribute)     \
  X(cuMemPoolDestroy)          \
  X(cuMemAllocFromPoolAsync)   \
  X(cuMemFreeAsync)            \
  X(cuMemHostAlloc)            \
  X(cuMemFreeHost)             \
  X(cuMemcpyHtoDAsync)         \
  X(cuMemcpyDtoHAsync)         \
  X(cuMemcpyDtoDAsync)         \
  X(cuMemsetD8Async)           \
  X(cuStreamCreate)            \
  X(cuStreamSynchronize)       \
  X(cuStreamDestroy)           \
  X(cuEventCreate)             \
  X(cuEventRecord)             \
  X(cuEventQuery)              \
  X(cuEventSynchronize)        \
  X(cuEventElapsedTime)        \
  X(cuEventDestroy)

#define HP_CUDA_KERNEL_FUNCTIONS(X) \
  X(cuModuleLoadData)               \
  X(cuModuleGetFunction)            \
  X(cuFuncGetAttribute)             \
  X(cuFuncSetAttribute)             \
  X(cuTensorMapEncodeTiled)         \
  X(cuModuleUnload)                 \
  X(cuLaunchKernel)

#define HP_CUDA_GRAPH_FUNCTIONS(X)  \
  X(cuGraphCreate)                  \
  X(cuGraphAddKernelNode)           \
  X(cuGraphInstantiate)             \
  X(cuGraphExecKernelNodeSetParams) \
  X(cuGraphLaunch)                  \
  X(cuGraphExecDestroy)             \
  X(cuGraphDestroy)

#define HP_NVRTC_FUNCTIONS(X)  \
  X(nvrtcVersion)              \
  X(nvrtcGetNumSupportedArchs) \
  X(nvrtcGetSupportedArchs)    \
  X(nvrtcGetErrorString)       \
  X(nvrtcCreateProgram)        \
  X(nvrtcCompileProgram)       \
  X(nvrtcGetProgramLogSize)    \
  X(nvrtcGetProgramLog)        \
  X(nvrtcGetCUBINSize)         \
  X(nvrtcGetCUBIN)             \
  X(nvrtcGetPTXSize)           \
  X(nvrtcGetPTX)               \
  X(nvrtcDestroyProgram)

#define HP_CUBLAS_FUNCTIONS(X)            \
  X(cublasLtGetStatusName)                \
  X(cublasLtGetVersion)                   \
  X(cublasLtCreate)                       \
  X(cublasLtDestroy)                      \
  X(cublasLtMatmulDescCreate)             \
  X(cublasLtMatmulDescSetAttribute)       \
  X(cublasLtMatmulDescDestroy)            \
  X(cublasLtMatrixLayoutCreate)           \
  X(cublasLtMatrixLayoutSetAttribute)     \
  X(cublasLtMatrixLayoutDestroy)          \
  X(cublasLtMatmulPreferenceCreate)       \
  X(cublasLtMatmulPreferenceSetAttribute) \
  X(cublasLtMatmulPreferenceDestroy)      \
  X(cublasLtMatmulAlgoGetHeuristic)       \
  X(cublasLtMatmulAlgoConfigGetAttribute) \
  X(cublasLtMatmul)

// A function's symbol, after the macros of cuda.h are expanded.
#define HP_SYMBOL(name) HP_QUOTE(name)
#define HP_QUOTE(text) #text

namespace halfpipe::cuda {

inline constexpr const char* kDriverLibrary = "libcuda.so.1";

struct Driver {
#define HP_DRIVER_MEMBER(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-*)
  HP_CUDA_FUNCTIONS(HP_DRIVER_MEMBER)
  HP_CUDA_KERNEL_FUNCTIONS(HP_DRIVER_MEMBER)
  HP_CUDA_GRAPH_FUNCTIONS(HP_DRIVER_MEMBER)
  HP_NVRTC_FUNCTIONS(HP_DRIVER_MEMBER)
  HP_CUBLAS_FUNCTIONS(HP_DRIVER_MEMBER)
#undef HP_DRIVER_MEMBER
};

// Each fills its part of the table from a library that then stays loaded.
absl::Status LoadCuda(Driver& driver, const char* library_name = kDriverLibrary);
absl::Status LoadNvrtc(Driver& driver);
absl::Status LoadCublas(Driver& driver);

// Errors that leave the context unusable are UNAVAILABLE, and a lack of memory is
// RESOURCE_EXHAUSTED. `action` names what failed.
absl::Status ToStatus(const Driver& driver, CUresult result, absl::string_view action);
// A problem that cuBLASLt does not support is UNIMPLEMENTED.
absl::Status ToStatus(const Driver& driver, cublasStatus_t result, absl::string_view action);

}  // namespace halfpipe::cuda
