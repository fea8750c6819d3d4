#include "kernels/ops/definitions.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "halfpipe/half.h"
#include "kernels/base/check.h"

namespace halfpipe {
namespace {

constexpr std::nullopt_t kNone = std::nullopt;
constexpr double kRootOfEightOverPi = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

double Logistic(double x) { return 1 / (1 + std::exp(-x)); }

// x times its gate. At x = -inf the gate is 0, and the limit is -0 where the product would be NaN.
double Gated(double x, double gate) { return gate == 0 ? -0.0 : x * gate; }

// Python's `%`, which has the sign of the divisor, from C's, which has the sign of the dividend.
template <typename T>
T FloorRemainder(T truncated, T divisor) {
  return truncated != 0 && (truncated < 0) != (divisor < 0) ? truncated + divisor : truncated;
}

absl::int128 PythonRemainder(absl::int128 a, absl::int128 b) { return FloorRemainder(a % b, b); }

double PythonRemainder(double a, double b) {
  return std::copysign(FloorRemainder(std::fmod(a, b), b), b);
}

absl::int128 PythonQuotient(absl::int128 a, absl::int128 b) {
  return a / b - (PythonRemainder(a, b) != a % b ? 1 : 0);
}

// floor(a / b) would not do: it can be one too high, as for 1 // 0.1.
double PythonQuotient(double a, double b) {
  const double truncated = std::fmod(a, b);
  const double quotient = (a - truncated) / b - (FloorRemainder(truncated, b) != truncated ? 1 : 0);
  const double below = std::floor(quotient);
  return std::copysign(quotient - below > 0.5 ? below + 1 : below, a / b);
}

// In unsigned arithmetic, because the product may overflow even though the sum fits.
absl::int128 WrappingFma(absl::int128 a, absl::int128 b, absl::int128 c) {
  return static_cast<absl::int128>(static_cast<absl::uint128>(a) * static_cast<absl::uint128>(b) +
                                   static_cast<absl::uint128>(c));
}

}  // namespace

#define HP_CASE(Id, ...) case Op::k##Id:
#define HP_RETURN_REAL(Id, names, signature, cost, traits, real, ...) \
  case Op::k##Id:                                                     \
    return real;
#define HP_RETURN_INTEGER(Id, names, signature, cost, traits, real, integer) \
  case Op::k##Id:                                                            \
    return integer;

// NOLINTBEGIN(bugprone-branch-clone): rows may have the same definition.
double EvaluateInDouble(Op op, double a, double b, double c) {
  switch (op) {
    HP_ROUNDED_OPS(HP_RETURN_REAL)
    HP_FLOAT_OPS(HP_RETURN_REAL)
    HP_INTEGER_OPS(HP_CASE) break;
  }
  HP_UNREACHABLE();
}

std::optional<absl::int128> EvaluateInInt128(Op op, absl::int128 a, absl::int128 b,
                                             absl::int128 c) {
  switch (op) {
    HP_ROUNDED_OPS(HP_CASE) return kNone;
    HP_FLOAT_OPS(HP_RETURN_INTEGER)
    HP_INTEGER_OPS(HP_CASE) break;
  }
  HP_UNREACHABLE();
}
// NOLINTEND(bugprone-branch-clone)

#undef HP_CASE
#undef HP_RETURN_REAL
#undef HP_RETURN_INTEGER

}  // namespace halfpipe
