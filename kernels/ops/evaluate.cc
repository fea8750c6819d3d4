#include "kernels/ops/evaluate.h"

#include <array>
#include <cstddef>
#include <type_traits>
#include <utility>

#include "kernels/ops/bodies.h"

namespace halfpipe {
namespace {

template <typename T>
T Unwrap(Scalar lane) {
  if constexpr (std::is_same_v<T, float>) {
    return lane.real;
  } else {
    return lane.integer;
  }
}

Scalar Wrap(float real) { return {.real = real}; }
Scalar Wrap(bodies::Integer integer) { return {.integer = integer}; }

template <typename Result, typename... Operands>
Scalar Apply(Result (*body)(Operands...), const std::array<Scalar, 3>& operands) {
  return [&]<size_t... kPositions>(std::index_sequence<kPositions...>) {
    return Wrap(body(Unwrap<Operands>(operands[kPositions])...));
  }(std::index_sequence_for<Operands...>());
}

}  // namespace

Scalar Evaluate(Op op, Scalar a, Scalar b, Scalar c) {
  switch (op) {
#define HP_EVALUATE(Id, ...) \
  case Op::k##Id:            \
    return Apply(bodies::Id, {a, b, c});
    HP_OPS(HP_EVALUATE)
#undef HP_EVALUATE
  }
  return {};
}

}  // namespace halfpipe
