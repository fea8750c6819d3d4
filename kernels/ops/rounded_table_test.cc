#include "kernels/ops/rounded_table.h"

#include <gtest/gtest.h>
#include <mpfr.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <thread>

#include "halfpipe/half.h"

namespace halfpipe {
namespace {

class Number {
 public:
  explicit Number(mpfr_prec_t precision) { mpfr_init2(value_, precision); }
  Number(const Number&) = delete;
  Number& operator=(const Number&) = delete;
  ~Number() { mpfr_clear(value_); }

  mpfr_ptr get() { return value_; }

 private:
  mpfr_t value_;
};

// These have the signature of MPFR's own functions, and return whether the result is inexact.
using Function = int (*)(mpfr_ptr y, mpfr_srcptr x, mpfr_rnd_t rounding);

int Rsqrt(mpfr_ptr y, mpfr_srcptr x, mpfr_rnd_t rounding) {
  // IEEE 754 keeps the sign of a zero, and MPFR does not.
  return mpfr_zero_p(x) ? mpfr_ui_div(y, 1, x, rounding) : mpfr_rec_sqrt(y, x, rounding);
}

// The compound functions round a few times at this precision, which keeps 64 bits of the x^2 term
// that decides their result near zero.
mpfr_prec_t WorkingPrecision(mpfr_srcptr x) {
  return 64 + (mpfr_regular_p(x) ? std::max<mpfr_exp_t>(0, -mpfr_get_exp(x)) : 0);
}

void SigmoidInPlace(mpfr_ptr t) {
  mpfr_neg(t, t, MPFR_RNDN);
  mpfr_exp(t, t, MPFR_RNDN);
  mpfr_add_ui(t, t, 1, MPFR_RNDN);
  mpfr_ui_div(t, 1, t, MPFR_RNDN);
}

int Gate(mpfr_ptr y, mpfr_srcptr x, mpfr_srcptr gate, mpfr_rnd_t rounding) {
  return mpfr_zero_p(gate) ? mpfr_set_d(y, -0.0, rounding) : mpfr_mul(y, x, gate, rounding);
}

int Sigmoid(mpfr_ptr y, mpfr_srcptr x, mpfr_rnd_t rounding) {
  Number t(WorkingPrecision(x));
  mpfr_set(t.get(), x, MPFR_RNDN);
  SigmoidInPlace(t.get());
  return mpfr_set(y, t.get(), rounding);
}

int Silu(mpfr_ptr y, mpfr_srcptr x, mpfr_rnd_t rounding) {
  Number gate(WorkingPrecision(x));
  Sigmoid(gate.get(), x, MPFR_RNDN);
  return Gate(y, x, gate.get(), rounding);
}

int Gelu(mpfr_ptr y, mpfr_srcptr x, mpfr_rnd_t rounding) {
  Number t(WorkingPrecision(x));
  mpfr_sqrt_ui(t.get(), 2, MPFR_RNDN);
  mpfr_div(t.get(), x, t.get(), MPFR_RNDN);
  mpfr_neg(t.get(), t.get(), MPFR_RNDN);
  mpfr_erfc(t.get(), t.get(), MPFR_RNDN);
  mpfr_div_2ui(t.get(), t.get(), 1, MPFR_RNDN);
  return Gate(y, x, t.get(), rounding);
}

int GeluTanh(mpfr_ptr y, mpfr_srcptr x, mpfr_rnd_t rounding) {
  Number t(WorkingPrecision(x));
  Number scale(WorkingPrecision(x));
  mpfr_const_pi(scale.get(), MPFR_RNDN);
  mpfr_ui_div(scale.get(), 8, scale.get(), MPFR_RNDN);
  mpfr_sqrt(scale.get(), scale.get(), MPFR_RNDN);
  mpfr_pow_ui(t.get(), x, 3, MPFR_RNDN);
  mpfr_mul_ui(t.get(), t.get(), 44715, MPFR_RNDN);
  mpfr_div_ui(t.get(), t.get(), 1000000, MPFR_RNDN);
  mpfr_add(t.get(), t.get(), x, MPFR_RNDN);
  mpfr_mul(t.get(), t.get(), scale.get(), MPFR_RNDN);
  SigmoidInPlace(t.get());
  return Gate(y, x, t.get(), rounding);
}

// In the order of HP_ROUNDED_OPS.
constexpr auto kFunctions = std::to_array<Function>(
    {mpfr_exp,  mpfr_exp2, mpfr_expm1, mpfr_log,  mpfr_log2,  mpfr_log10, mpfr_log1p,
     mpfr_sqrt, Rsqrt,     mpfr_sin,   mpfr_cos,  mpfr_tan,   mpfr_asin,  mpfr_acos,
     mpfr_atan, mpfr_sinh, mpfr_cosh,  mpfr_tanh, mpfr_asinh, mpfr_acosh, mpfr_atanh,
     mpfr_erf,  Sigmoid,   Silu,       Gelu,      GeluTanh});
static_assert(kFunctions.size() == kRoundedFunctionCount);

template <typename T>
void ExpectCorrectRounding(Op op, DType dtype) {
  const uint16_t* table = RoundedTable(op, dtype);
  Number x(std::numeric_limits<T>::digits);
  Number y(std::numeric_limits<T>::digits + 1);
  for (int bits = 0; bits <= 0xffff; ++bits) {
    const auto input = static_cast<double>(T::FromBits(bits));
    mpfr_set_d(x.get(), input, MPFR_RNDN);
    // The result cut off one bit past T's last, and whether any was lost, decide its rounding.
    const int inexact = kFunctions[static_cast<size_t>(op)](y.get(), x.get(), MPFR_RNDZ);
    const T want(mpfr_get_d(y.get(), MPFR_RNDN) * (inexact != 0 ? 1 + 0x1p-30 : 1));
    const T got = T::FromBits(table[bits]);
    if (got.bits() != want.bits() && !(isnan(got) && isnan(want))) {
      FAIL() << DTypeName(dtype) << " input " << input << " gives " << got << ", not " << want;
    }
  }
}

class RoundedTableTest : public testing::TestWithParam<int> {};

TEST_P(RoundedTableTest, EveryEntryIsCorrectlyRounded) {
  ExpectCorrectRounding<Half>(kOps[GetParam()].op, DType::kF16);
  ExpectCorrectRounding<BFloat16>(kOps[GetParam()].op, DType::kBf16);
}

INSTANTIATE_TEST_SUITE_P(Functions, RoundedTableTest, testing::Range<int>(0, kFunctions.size()),
                         [](const auto& row) { return std::string(kOps[row.param].id); });

TEST(RoundedTable, ThreadsThatRaceForATableAllSeeItFinished) {
  std::array<uint16_t, 4> seen = {};
  {
    std::array<std::jthread, 4> threads;
    for (size_t i = 0; i < threads.size(); ++i) {
      threads[i] = std::jthread(
          [&seen, i] { seen[i] = RoundedTable(Op::kTanh, DType::kF16)[Half(-60000).bits()]; });
    }
  }
  for (const uint16_t bits : seen) EXPECT_EQ(Half::FromBits(bits), Half(-1));
}

}  // namespace
}  // namespace halfpipe
