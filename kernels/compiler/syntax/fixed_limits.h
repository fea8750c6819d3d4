// The fixed limits on a program. Together they bound the time, memory and stack of any compile.
#pragma once

#include <cstddef>
#include <cstdint>

namespace halfpipe::language {

inline constexpr size_t kMaxProgramBytes = size_t{1} << 20;
inline constexpr size_t kMaxNameBytes = 1024;
inline constexpr size_t kMaxMessageBytes = 2048;
// The depth of brackets, signs, blocks, calls and lists, each counted separately.
inline constexpr int kMaxNesting = 200;
inline constexpr size_t kMaxParameters = 255;
// Operators, calls and subscripts that work on tensors.
inline constexpr int64_t kMaxOperations = 100'000;
inline constexpr int64_t kMaxLoopTurns = 100'000;
// The last axis of attention's queries, keys and values. It bounds a kernel's scratch.
inline constexpr int64_t kMaxAttentionFeatures = 16'384;
inline constexpr size_t kMaxEinsumOperands = 32;
// The size, stride, padding and dilation of a sliding window, and a convolution's groups.
inline constexpr int64_t kMaxWindowSize = int64_t{1} << 24;

// These bound what the limits above do not: constant arithmetic in an exponential number of calls,
// a list that doubles in a loop, and many operations that each become dozens of nodes.
inline constexpr int64_t kMaxSteps = 5'000'000;
inline constexpr int64_t kMaxListItems = int64_t{1} << 20;
inline constexpr int64_t kMaxGraphSize = int64_t{1} << 20;

}  // namespace halfpipe::language
