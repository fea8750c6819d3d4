// What an error tells its reader to write must work, and give what the refused program meant.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <initializer_list>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/compiler/testing/examples.h"

namespace halfpipe {
namespace {

using testing::HasSubstr;
using testing::Not;

struct Hint {
  const char* refused;
  const char* hinted;   // is in the error, and is then run
  const char* outcome;  // of running it
};

// `setup` comes before both programs.
void ExpectHints(absl::string_view setup, std::initializer_list<Hint> hints) {
  for (const auto& [refused, hinted, outcome] : hints) {
    const std::string error = Outcome(absl::StrCat(setup, "\n", refused));
    EXPECT_THAT(error.substr(0, error.find('\n')), HasSubstr(hinted)) << refused;
    EXPECT_EQ(Outcome(absl::StrCat(setup, "\n", hinted)), outcome) << hinted;
  }
}

TEST(HintsTest, ForIntegers) {
  ExpectHints("a = i64([-2**53 - 1]); x = a; b = 10; n = 3",
              {
                  {"a >> n", "i64(a) // 2**n", "i64[1] -1125899906842625"},
                  {"a << n", "i64(a) * 2**n", "i64[1] -72057594037927944"},
                  {"x & 7", "i64(x) % 2**n", "i64[1] 7"},
                  {"mod(a, b)", "a % b", "i64[1] 7"},
                  {"a.remainder(b)", "a % b", "i64[1] 7"},
                  {"floor_divide(a, b)", "a // b", "i64[1] -900719925474100"},
                  {"int(x)", "i64(x)", "i64[1] -9007199254740993"},
                  {"x | x", "bool(x)", "bool[1] 1"},
                  {"x + [1, 2]", "i64([1, 2])", "i64[2] 1 2"},
                  {"array([1, 2])", "i64([1, 2])", "i64[2] 1 2"},
                  {"10000000000000000000", "1e19", "f32[] 9.9999999805e+18"},
              });
  ExpectHints("a = i32([4097]); x = a; b = 2", {
                                                   {"a ^ b", "a ** b", "i32[1] 16785409"},
                                                   {"power(a, b)", "a ** b", "i32[1] 16785409"},
                                                   {"a.pow(b)", "a ** b", "i32[1] 16785409"},
                                                   {"square(x)", "x * x", "i32[1] 16785409"},
                                                   {"x + 2**40", "i64(x)", "i64[1] 4097"},
                                               });
  ExpectHints("a = i32([-1]); x = a; n = 31",
              {{"a >> n", "i64(a) // 2**n", "i64[1] -1"},
               {"x & 0x7fffffff", "i64(x) % 2**n", "i64[1] 2147483647"}});
  ExpectHints("a = 2; b = i32([2, 0])", {{"a ** b", "i64([1, 2, 4])[b]", "i64[2] 4 1"}});
  ExpectHints("a = i32([2]); b = -1", {{"a ** b", "pow(a, b)", "f32[1] 0.5"}});
}

TEST(HintsTest, ForProductsOfIntegers) {
  ExpectHints("a = i32([2**30 + 1, 1]); b = i32([4, 3])",
              {{"a @ b", "sum(i64(a) * b, axis=-1)", "i64[] 4294967303"}});
  ExpectHints(
      "a = i32([2**30 + 1, 1]); b = i32([[[4, 0, 1], [3, 1, 0]]])",
      {{"a @ b", "sum(i64(a)[:, None] * b, axis=-2)", "i64[1, 3] 4294967303 1 1073741825"}});
  ExpectHints("a = i32([[[2**30 + 1, 1]], [[1, 2]]]); b = i32([[4, 0, 1], [3, 1, 0]])",
              {{"a @ b", "sum(i64(a)[..., None] * b[..., None, :, :], axis=-2)",
                "i64[2, 1, 3] 4294967303 1 1073741825 10 2 1"}});
  ExpectHints("a = v; b = i32([1, 2, 2**24])", {{"a @ b", "f32(b)", "f32[3] 1 2 16777216"}});
  ExpectHints("a = v; b = 2", {{"a @ b", "a * b", "f16[3] 2 -4 6"}});
}

TEST(HintsTest, ForBools) {
  ExpectHints("a = v > 0; x, mask, condition = a, a, a; b = v > 1; c = 2",
              {
                  {"a and b", "(a) & (b)", "bool[3] 0 0 1"},
                  {"a || b", "(a) | (b)", "bool[3] 1 0 1"},
                  {"not a", "~(a)", "bool[3] 0 1 0"},
                  {"a ^ b", "a != b", "bool[3] 1 0 0"},
                  {"-x", "~x", "bool[3] 0 1 0"},
                  {"-x", "-i64(x)", "i64[3] -1 0 -1"},
                  {"a < b < c", "(a < b) & (b < c)", "bool[3] 0 0 0"},
                  {"a if condition else b", "where(condition, a, b)", "bool[3] 1 0 1"},
                  {"a[mask]", "where(mask, a, b)", "bool[3] 1 0 1"},
              });
}

TEST(HintsTest, ForOtherSpellings) {
  ExpectHints("a = v; b = -v; axes = [1, 0]; shape = [6]; low = 2; high = 3; n = 2",
              {
                  {"dot(a, b)", "a @ b", "f16[] -14"},
                  {"matmul(a, b)", "a @ b", "f16[] -14"},
                  {"cat([a, b])", "concat([a, b])", "f16[6] 1 -2 3 -1 2 -3"},
                  {"stack([a, b])", "concat([a[None], b[None]])", "f16[2, 3] 1 -2 3 -1 2 -3"},
                  {"f16([a, b])", "concat([a[None], b[None]])", "f16[2, 3] 1 -2 3 -1 2 -3"},
                  {"x.permute(1, 0)", "transpose(x, axes)", "f16[3, 2] 1 4 2 5 3 6"},
                  {"x.reshape(6)", "reshape(x, shape)", "f16[6] 1 2 3 4 5 6"},
                  {"clamp(x, 2, 3)", "clip(x, low, high)", "f16[2, 3] 2 2 3 3 3 3"},
                  {"max(a, b)", "maximum(a, b)", "f16[3] 1 2 3"},
                  {"len(x)", "x.shape[0]", "i64[] 2"},
                  {"range(n)", "arange(n)", "i64[2] 0 1"},
                  {"float32(x)", "f32(x)", "f32[2, 3] 1 2 3 4 5 6"},
              });
  ExpectHints("x = v; ids = f32([2])", {
                                           {"x[[0, 2]]", "x[i64([0, 2])]", "f16[2] 1 3"},
                                           {"x[ids]", "i64(ids)", "i64[1] 2"},
                                       });
}

TEST(HintsTest, NothingIsSuggestedThatWouldFail) {
  EXPECT_THAT(Outcome("x.unsqueeze(0)"), HasSubstr("no methods or modules\n"));
  EXPECT_THAT(Outcome("x + np.e"), HasSubstr("no modules\n"));
  EXPECT_THAT(Outcome("x + np.pi"), HasSubstr("so write pi\n"));
  EXPECT_THAT(Outcome("x[:, [0, 2]]"), Not(HasSubstr("make a tensor")));
  EXPECT_THAT(Outcome("v[[True, False, True]]"), HasSubstr("the positions that are True"));
  EXPECT_THAT(Outcome("[0] * 3"), HasSubstr("does not repeat a list"));
}

}  // namespace
}  // namespace halfpipe
