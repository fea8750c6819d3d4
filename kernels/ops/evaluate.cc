#include "kernels/ops/evaluate.h"

#include <array>
#include <cmath>
#include <cstddef>
#include <limits>
#include <numbers>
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

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// x times a gate that is 0 at -inf.
double Gated(double x, double gate) { return gate == 0 ? -0.0 : x * gate; }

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

double EvaluateInDouble(Op op, double x) {
  constexpr double kRootOfEightOverPi = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  // clang-format off
  switch (op) {
    case Op::kExp: return std::exp(x);
    case Op::kExp2: return std::exp2(x);
    case Op::kExpm1: return std::expm1(x);
    case Op::kLog: return std::log(x);
    case Op::kLog2: return std::log2(x);
    case Op::kLog1p: return std::log1p(x);
    case Op::kSqrt: return std::sqrt(x);
    case Op::kRsqrt: return 1 / std::sqrt(x);
    case Op::kSin: return std::sin(x);
    case Op::kCos: return std::cos(x);
    case Op::kTan: return std::tan(x);
    case Op::kAsin: return std::asin(x);
    case Op::kAcos: return std::acos(x);
    case Op::kAtan: return std::atan(x);
    case Op::kSinh: return std::sinh(x);
    case Op::kCosh: return std::cosh(x);
    case Op::kTanh: return std::tanh(x);
    case Op::kAsinh: return std::asinh(x);
    case Op::kAcosh: return std::acosh(x);
    case Op::kAtanh: return std::atanh(x);
    case Op::kErf: return std::erf(x);
    case Op::kSigmoid: return Sigmoid(x);
    case Op::kSilu: return Gated(x, Sigmoid(x));
    case Op::kGelu: return Gated(x, std::erfc(-x / std::numbers::sqrt2) / 2);
    case Op::kGeluTanh: return Gated(x, Sigmoid(kRootOfEightOverPi * (x + 0.044715 * x * x * x)));
    default: return std::numeric_limits<double>::quiet_NaN();
  }
  // clang-format on
}

}  // namespace halfpipe
