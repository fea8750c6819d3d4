// Kernel sources to machine code, through NVRTC.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "kernels/cuda/driver/driver.h"
#include "kernels/cuda/driver/kernel_folder.h"
#include "kernels/cuda/driver/once_cache.h"

namespace halfpipe::cuda {

struct Cubin {
  // Machine code or, for a GPU that NVRTC does not know, PTX. The driver loads either.
  std::string image;

  int64_t bytes() const { return static_cast<int64_t>(image.size()); }
};

// Shared by all GPUs. Thread-safe. `architecture` is the SM number, such as 90 for sm_90.
class Compiler {
 public:
  Compiler(const Driver& driver, int64_t cache_bytes, KernelFolder folder = KernelFolder())
      : driver_(driver), folder_(std::move(folder)), cache_(cache_bytes) {}

  // Looks in memory and then in the folder, before it runs NVRTC.
  absl::StatusOr<std::shared_ptr<const Cubin>> Compile(const std::string& source, int architecture);
  // Looks only in memory.
  bool HasCompiled(const std::string& source, int architecture) const;

 private:
  const Driver driver_;
  const KernelFolder folder_;
  OnceCache<Cubin> cache_;
};

}  // namespace halfpipe::cuda
