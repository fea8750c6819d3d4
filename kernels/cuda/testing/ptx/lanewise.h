// Handlers for the instructions in which each lane computes one value from its own operands.
#pragma once

#include <bit>
#include <cfenv>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "kernels/cuda/testing/ptx/machine.h"
#include "kernels/cuda/testing/ptx/statement.h"

namespace halfpipe::cuda::ptx {

template <typename T>
T FromBits(uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) {
    return std::bit_cast<float>(static_cast<uint32_t>(bits));
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<double>(bits);
  } else if constexpr (std::is_same_v<T, bool>) {
    return (bits & 1) != 0;
  } else {
    return static_cast<T>(bits);
  }
}

// A signed integer is sign-extended. Every f32 NaN becomes the one that GPUs make.
template <typename T>
uint64_t ToBits(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return __builtin_isnan(value) ? 0x7fffffffU : std::bit_cast<uint32_t>(value);
  } else if constexpr (std::is_same_v<T, double>) {
    return std::bit_cast<uint64_t>(value);
  } else {
    return static_cast<uint64_t>(value);  // NOLINT(bugprone-signed-char-misuse)
  }
}

template <typename Function, typename... Sources, size_t... kIndex>
void ApplyToLanes(Warp& warp, const int* slots, Mask lanes, std::index_sequence<kIndex...>) {
  const std::array sources = {warp[slots[kIndex + 1]].data()...};
  const auto compute = [&](int lane) {
    return ToBits(Function()(FromBits<Sources>(sources[kIndex][lane])...));
  };
  Register& target = warp[slots[0]];
  if (lanes == kAllLanes) {
    // The target may be a source too. Going through a copy lets the compiler vectorize.
    Register results;
    for (int lane = 0; lane < kLanes; ++lane) results[lane] = compute(lane);
    target = results;
  } else {
    ForLanes(lanes, [&](int lane) { target[lane] = compute(lane); });
  }
}

template <typename Function, typename Result, typename... Sources>
Handler HandlerFor(Result (Function::* /*call*/)(Sources...) const) {
  return [](Warp& warp, const Instruction& instruction, Mask lanes) {
    ApplyToLanes<Function, Sources...>(warp, instruction.slots.data(), lanes,
                                       std::index_sequence_for<Sources...>());
    return true;
  };
}

// The handler that sets its first slot to a lambda of the others, which it reads as the types of
// the lambda's parameters.
template <typename Function>
Handler Lanewise(Function /*function*/) {
  return HandlerFor(&Function::operator());
}

// Returns `choose(T())` for the integer type T that `type` names.
template <typename Choose>
auto ForInteger(Type type, Choose choose) {
  const bool is_signed = type.kind == Type::kSigned;
  if (type.bits == 16) return is_signed ? choose(int16_t{}) : choose(uint16_t{});
  if (type.bits == 32) return is_signed ? choose(int32_t{}) : choose(uint32_t{});
  if (type.bits != 64) Fail("an unknown type");
  return is_signed ? choose(int64_t{}) : choose(uint64_t{});
}

// The same for float and double.
template <typename Choose>
auto ForFloat(Type type, Choose choose) {
  if (type.bits < 32) Fail("an unknown type");
  return type.bits == 32 ? choose(float{}) : choose(double{});
}

// Emits `handler` on operand 0 as its target and the next `sources` operands.
Instruction& EmitLanewise(Statement& statement, Handler handler, int sources);
// Copies all 64 bits.
Handler Move();

// Takes .rn, .rz, .rm or .rp, and returns that mode of <cfenv>.
int TakeRounding(Statement& statement);
// Like Statement::Compute(), in that mode.
int ComputeRounded(Statement& statement, Handler handler, Slots sources, int rounding);
// These return the slot of an f32 with a subnormal flushed to zero, or clamped to [0, 1].
int FlushSubnormal(Statement& statement, int slot);
int Saturate(Statement& statement, int slot);

}  // namespace halfpipe::cuda::ptx
