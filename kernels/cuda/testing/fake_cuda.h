// A fake CUDA for tests, which interprets the kernels' PTX on the host. It says nothing about
// speed.
//
// Queued work runs only when somebody waits for it, fresh memory holds garbage, and whatever the
// real libraries forbid or leave undefined fails the current test.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>

#include "kernels/cuda/driver/driver.h"
#include "kernels/cuda/testing/ptx/ptx.h"

namespace halfpipe::cuda::fake {

// The SM number of each ordinal. sm_75 cannot multiply bf16.
inline constexpr std::array kArchitectures = {90, 75, 80, 75};
inline constexpr int kGpuCount = kArchitectures.size();

Driver FakeDriver();

// A mistake to plant in the kernels that are compiled from now on, as by a GPU that is opened next:
// `wrong` replaces every `right` in their sources and headers.
struct PlantedFault {
  std::string right;
  std::string wrong;
};

struct Faults {
  int gpu_count = kGpuCount;
  int driver_version = CUDA_VERSION;
  int64_t memory_bytes = int64_t{4} << 30;
  // The part of `memory_bytes` that another process takes, unseen by cuMemGetInfo().
  int64_t stolen_bytes = 0;
  int multiprocessors = 100;
  bool refuses_half_products = false;
  bool forgets_graph_patches = false;
  // Events then show a kernel as taking twice as long as a product of cuBLASLt.
  bool has_slow_kernels = false;
  // Together these decide which of its known faults cuBLASLt has. 0 is the GPU's own architecture.
  int cublas_version = 130100;
  int cublas_architecture = 0;
  // The ordinal whose f32 products are made in TF32.
  int tf32_gpu = -1;
  // After this many more calls that can fail, one fails with `error`.
  int64_t calls_until_error = -1;
  CUresult error = CUDA_SUCCESS;
  // With this, a kernel's error only poisons its context, and does not fail the test.
  PlantedFault planted;
  // For tests that only count. Kernels and cuBLASLt's products do not run, and large blocks of
  // memory are neither filled nor copied, so they take none of the host's.
  bool skips_kernels = false;
};

struct Counts {
  int64_t fallible_calls = 0;
  int64_t launches = 0;
  int64_t products = 0;
  int64_t modules_loaded = 0;
  int64_t uploaded_bytes = 0;
  int64_t downloaded_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t allocations = 0;
  int64_t waits = 0;
  int64_t spinning_waits = 0;  // those in which the real driver would keep a core busy
  int64_t graphs_made = 0;
  int64_t graph_launches = 0;
  int64_t launches_in_graphs = 0;  // also counted in `launches`
  int64_t nodes_patched = 0;
  // With Faults::skips_kernels: by the address of each allocation, the launches and products that
  // were given an address in it.
  std::map<CUdeviceptr, int64_t> users;
  ptx::BankConflicts bank_conflicts;
  // What the latest kernel to fail did wrong.
  std::string kernel_error;
};

// Also resets the counts.
void SetFaults(const Faults& faults);
Counts GetCounts();
// As after an illegal access: every call fails until the context is released.
void Poison(int ordinal);

}  // namespace halfpipe::cuda::fake
