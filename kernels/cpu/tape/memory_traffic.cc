#include "kernels/cpu/tape/memory_traffic.h"

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "kernels/simd/processor.h"

namespace halfpipe::cpu {
namespace {

bool IsBeyondL2(const Buffer& buffer) { return buffer.cell < 0 && buffer.bytes() >= 2 << 20; }

// Whether the walk is one sequential memory stream.
bool IsSequential(const Walk& walk, const Frame& frame) {
  return walk.columns.Steps(1) && (frame.outer_rank == 0 || walk.rows.Steps(frame.columns));
}

// Every access that the lookahead can follow, in the order of use. A transpose prefetches for
// itself.
std::vector<Prefetch> CandidatesOf(const TapeProgram& program) {
  std::vector<Prefetch> found;
  const auto add_if_in_place = [&](int index, bool ends_only) {
    const Location& location = program.locations[index];
    if (location.kind == Location::Kind::kMemory && location.spread != Spread::kUniform) {
      found.push_back({.walk = static_cast<int>(location.index), .ends_only = ends_only});
    }
  };
  for (const Operation& operation : program.operations) {
    for (const int operand : std::span(operation.locations).subspan(1))
      add_if_in_place(operand, false);
    add_if_in_place(operation.locations[0], operation.non_temporal);
    const Location& operand = program.locations[operation.locations[1]];
    using enum Operation::Kind;
    if (operation.kind == kCollect || operation.kind == kScatter ||
        operation.kind == kNonTemporalStore) {
      found.push_back({.walk = operation.walk, .ends_only = operation.kind == kNonTemporalStore});
    } else if (operation.kind == kGather && operand.kind == Location::Kind::kMemory &&
               operand.spread == Spread::kPerRow) {
      found.push_back({.walk = operation.walk, .indices = operation.locations[1]});
    }
  }
  for (const int result : program.results) add_if_in_place(result, false);
  return found;
}

// Whether two accesses pass over the same lines soon after each other, as those of a stencil do.
bool RunTogether(const Access& a, const Access& b) {
  constexpr int64_t kNearElements = 32 << 10;
  return a.buffer == b.buffer && a.layout.strides == b.layout.strides &&
         std::abs(a.layout.offset - b.layout.offset) <= kNearElements;
}

std::vector<Prefetch> PrefetchesFor(std::span<const Buffer> buffers, const TapeProgram& program) {
  std::vector<Prefetch> chosen;
  for (const Prefetch& candidate : CandidatesOf(program)) {
    const Access& access = *program.walks[candidate.walk].access;
    if (!IsBeyondL2(buffers[access.buffer])) continue;
    const auto twin = std::ranges::find_if(chosen, [&](const Prefetch& other) {
      return other.indices == candidate.indices &&
             RunTogether(*program.walks[other.walk].access, access);
    });
    if (twin == chosen.end()) {
      if (chosen.size() < kMostPrefetches) chosen.push_back(candidate);
    } else if (access.layout.offset > program.walks[twin->walk].access->layout.offset) {
      *twin = candidate;  // it comes to each line first
    }
  }
  return chosen;
}

}  // namespace

bool BypassesCaches(const Buffer& buffer) {
  // A later stage reads a temporary, and L3 is worth more then.
  constexpr int64_t kBeyondL3Bytes = 24 << 20;
  return buffer.cell < 0 &&
         buffer.bytes() >= (buffer.is_output ? simd::NonTemporalBytes() : kBeyondL3Bytes);
}

void PlanTraffic(std::span<const Buffer> buffers, TapeProgram& program) {
  const auto is_large = [&](int walk) {
    return IsBeyondL2(buffers[program.walks[walk].access->buffer]);
  };
  if (std::ranges::none_of(program.buffer_walks, is_large)) return;
  program.effort = program.caller_accumulates ? kLightEffort * std::ssize(program.results) : 0;
  for (const Operation& operation : program.operations) program.effort += operation.effort;
  program.prefetches = PrefetchesFor(buffers, program);
  // One light loop never leaves the memory idle, and the hardware prefetcher keeps up with it.
  const auto is_sequential = [&](const Prefetch& prefetch) {
    return prefetch.indices == 0 && IsSequential(program.walks[prefetch.walk], program.frame);
  };
  const bool is_followed = !program.caller_accumulates && program.effort <= kLightEffort &&
                           std::ranges::all_of(program.prefetches, is_sequential);
  if (is_followed || program.effort == 0) program.prefetches.clear();
}

}  // namespace halfpipe::cpu
