// Integers keep all their digits. The expected values are Python's and NumPy's.
#include <gtest/gtest.h>

#include <cstdint>
#include <limits>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/compiler/testing/examples.h"
#include "kernels/ops/testing.h"

namespace halfpipe {
namespace {

TEST(IntegersTest, PowersOfConstantsStayExactBeyondI64) {
  ExpectOutcomes({
      {"2**63 - 1", "i64[] 9223372036854775807"},
      {"-2**63", "i64[] -9223372036854775808"},
      {"i64([-(2**63) + 1, 10**19 - 10**18 - 1])",
       "i64[2] -9223372036854775807 8999999999999999999"},
      {"(2**64 - 1) // 3", "i64[] 6148914691236517205"},
      {"-3**70 % 1000003", "i64[] 48153"},
      {"minimum(2**64, 2**53 + 1)", "i64[] 9007199254740993"},
      {"where(False, 2**64, 2**53 + 1)", "i64[] 9007199254740993"},
      {"(-1) ** (2**64 + 1)", "i64[] -1"},
      {"(2**100 + 1 > 2**100) & (2**100 + 2 > 2**100 + 1) & (2**100 + 1 > 2.0**100)", "bool[] 1"},
      {"f32(2**80 + 2**56 + 1) / 2**80", "f32[] 1.0000001192"},
      {"2**64", "f32[] 1.8446744074e+19"},
      {"2**200 / 2**100 / 2**99", "f32[] 2"},
      {"2**125 * 2**125 / 2**249", "f32[] 2"},
      {"(v > 0) * 2**64 / 2**63", "f32[3] 2 0 2"},
      {"ids / 2**64 * 2**65", "f32[2] -2 0"},
  });
  ExpectInvalid({
      {"ids + 2**63", "does not fit i64"},
      {"ids % 2**64", "does not fit i64"},
      {"where(ids < 0, ids, -2**63 - 1)", "does not fit i64"},
      {"i64([2**63])", "does not fit i64"},
      {"10**40 % 7", "below 2**126"},
  });
}

TEST(IntegersTest, DivisionRoundsDown) {
  ExpectOutcomes({
      {"i64([2**53 + 1, -7, 7]) // i32([1, 2, -2])", "i64[3] 9007199254740993 -4 -4"},
      {"i64([2**53 + 1, -7, 7]) % i32([10, 2, -2])", "i64[3] 3 1 -1"},
      {"a, b = ids // 0, 5 % ids", "a: i64[2] 0 0; b: i64[2] 0 0"},
      {"i64([-2**63]) // -1", "i64[1] -9223372036854775808"},
      {"i32([-2**31]) // -1 < 0", "bool[1] 1"},
      {"(v > 0) // (v > 1)", "i64[3] 0 0 1"},
      {"y = i32([17]); y //= 2; y %= 5", "y: i32[1] 3"},
      {"a, b = v // -2.5, v % 2.5", "a: f16[3] -1 0 -2; b: f16[3] 1 0.5 0.5"},
      {"a, b = v // 0, v % 0", "a: f16[3] inf -inf inf; b: f16[3] nan nan nan"},
      {"f32([1 // 0.1, -7.5 // 2, -7.5 % 2, 4 % -2.0, 0 // -2.0, -1 % inf])",
       "f32[6] 9 -4 0.5 -0 -0 inf"},
  });
}

TEST(IntegersTest, PowersWrapInTheirOwnType) {
  ExpectOutcomes({
      {"i32([4097, 65536, -3]) ** 2", "i32[3] 16785409 0 9"},
      {"i32([2]) ** 31 < 0", "bool[1] 1"},
      {"i64([3, -3]) ** 39", "i64[2] 4052555153018976267 -4052555153018976267"},
      {"i64([3]) ** (2**63 - 1)", "i64[1] -6148914691236517205"},
      {"i32([0, 5]) ** 0", "i32[2] 1 1"},
      {"ids ** True", "i64[2] -1 0"},
      {"(v > 0) ** 6", "i64[3] 1 0 1"},
      {"pow(i32([3]), 2)", "f32[1] 9"},
  });
}

TEST(IntegersTest, ReductionsLoseNothing) {
  ExpectOutcomes({
      {"sum(i32([2147483647, 1]))", "i64[] 2147483648"},
      {"sum(i32([[7]]), axis=0)", "i64[1] 7"},
      {"sum(i32([]))", "i64[] 0"},
      {"mean(i32([2**30 + 1, -2**30]))", "f32[] 0.5"},
      {"mean(i64([2**62 + 1, -2**62]))", "f32[] 0.5"},
      {"mean(i64([[2**62], [-2**62]]) + i64(zeros([7])), axis=1) / 2**62", "f32[2] 1 -1"},
      {"mean(i64([]))", "f32[] nan"},
      {"argmax(i64([2**53, 2**53 + 1]))", "i64[] 1"},
      {"argmin(i64([0, -2**63 + 1, -2**63, -2**63]))", "i64[] 2"},
      {"argmin(i32([0, -2**31]))", "i64[] 1"},
  });
}

TEST(IntegersTest, ComparisonsWithFloatsAreExact) {
  ExpectOutcomes({
      {"i64([1700000001]) > 1.7e9", "bool[1] 1"},
      {"i32([16777217, 16777216]) == f32([[16777216]])", "bool[1, 2] 0 1"},
      {"bf16([256]) + 1 < i32([257])", "bool[1] 1"},
      {"i64([2**63 - 1]) < 2**63", "bool[1] 1"},
      {"i64([-2**63]) > -2**64", "bool[1] 1"},
      {"i32([5]) < 1e10", "bool[1] 1"},
      {"a, b = i32([5]) < 2**40, i32([5]) == 2**32 + 5", "a: bool[1] 1; b: bool[1] 0"},
      {"(v > 0) >= 1e-60", "bool[3] 1 0 1"},
      {"f32([16777216]) == 16777217", "bool[1] 1"},
  });
}

// What ==, !=, <, <=, > and >= give. A long double holds every i64 and every double.
std::string Truths(long double a, long double b) {
  std::string text = "bool[6]";
  for (const bool truth : {a == b, a != b, a<b, a <= b, a> b, a >= b}) text += truth ? " 1" : " 0";
  return text;
}

TEST(IntegersTest, EveryComparisonAgreesWithWiderArithmetic) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const std::string all = "; concat([a == b, a != b, a < b, a <= b, a > b, a >= b])";
  for (const int64_t integer : AwkwardIntegers()) {
    const auto near = static_cast<double>(integer);
    for (const double real : {near, near + 0.5, near - 0.5, 0x1p63, -0x1p63, kInfinity, -kInfinity,
                              std::numeric_limits<double>::quiet_NaN()}) {
      const std::string tensor = absl::StrCat("i64([", integer, "])");
      const std::string constant = absl::StrFormat("%.1f", real);
      EXPECT_EQ(Outcome(absl::StrCat("a = ", tensor, "; b = ", constant, all)),
                Truths(integer, real))
          << integer << " and " << constant;
      EXPECT_EQ(Outcome(absl::StrCat("b = ", tensor, "; a = f32(", constant, ")", all)),
                Truths(static_cast<float>(real), integer))
          << constant << " and " << integer;
    }
  }
}

}  // namespace
}  // namespace halfpipe
