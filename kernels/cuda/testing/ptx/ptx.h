// Runs PTX on the host, for tests. Translate() decodes a kernel into instructions that each act on
// a whole warp, and Run() interprets them.
//
// It is stricter than a GPU. Every access is checked for bounds and alignment, whatever is not
// initialized holds garbage, asynchronous work ends as late as it may, and a race in shared memory
// or a deadlock is an error. Races in global memory are not detected.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace halfpipe::cuda::ptx {

struct Range {
  uint64_t begin = 0;
  uint64_t end = 0;
};

// What a driver needs to know of a kernel.
struct Signature {
  std::string name;
  // The SM number of the target. With a suffix, as in sm_90a, no other architecture can run it.
  int architecture = 0;
  bool architecture_specific = false;
  // Where each parameter lies in the block of parameters.
  std::vector<Range> parameters;
  int static_shared_bytes = 0;
  int min_threads = 1;
  int max_threads = 1024;
};

struct Program;

// `text` must hold one kernel. An unknown instruction or modifier is an error.
absl::StatusOr<std::shared_ptr<const Program>> Translate(std::string_view text);
const Signature& SignatureOf(const Program& program);

// How many more passes over shared memory each kind of instruction took than it would have without
// bank conflicts.
struct BankConflicts {
  int64_t ldmatrix = 0;
  int64_t cp_async = 0;
  int64_t loads = 0;
  int64_t stores = 0;
};

// A one-dimensional grid.
struct Launch {
  int64_t blocks = 1;
  int threads = 1;
  int dynamic_shared_bytes = 0;
  std::span<const std::byte> parameters;
  // The host memory that serves as global memory, in order of address.
  std::span<const Range> memory;
};

// Runs the blocks one after another, last to first, and adds to `conflicts`. An error says what the
// kernel did wrong, and where. Not thread-safe.
absl::Status Run(const Program& program, const Launch& launch, BankConflicts& conflicts);

}  // namespace halfpipe::cuda::ptx
