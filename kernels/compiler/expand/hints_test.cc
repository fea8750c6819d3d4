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
                  {"tensor([1, 2])", "array(x)", "i64[1] -9007199254740993"},
                  {"10000000000000000000", "1e19", "f32[] 9.9999999805e+18"},
              });
  ExpectHints("a = i32([4097]); x = a; b = 2",
              {{"a.pow(b)", "a ** b", "i32[1] 16785409"}, {"x + 2**40", "i64(x)", "i64[1] 4097"}});
  ExpectHints("a = i32([-1]); n = 31", {{"a >> n", "i64(a) // 2**n", "i64[1] -1"}});
  ExpectHints("a = v; x = v; b = 2", {{"a ^ b", "a ** b", "f16[3] 1 4 9"},
                                      {"x | x", "bool(x)", "bool[3] 1 1 1"},
                                      {"a @ b", "a * b", "f16[3] 2 -4 6"}});
  ExpectHints("a = 2; b = i32([2, 0])", {{"a ** b", "i64([1, 2, 4])[b]", "i64[2] 4 1"}});
  ExpectHints("a = i32([2]); b = -1", {{"a ** b", "pow(a, b)", "f32[1] 0.5"}});
}

TEST(HintsTest, ForBools) {
  ExpectHints("a = v > 0; x, mask, condition = a, a, a; b = v > 1; c = 2",
              {
                  {"a and b", "(a) & (b)", "bool[3] 0 0 1"},
                  {"a || b", "(a) | (b)", "bool[3] 1 0 1"},
                  {"not a", "~(a)", "bool[3] 0 1 0"},
                  {"-x", "~x", "bool[3] 0 1 0"},
                  {"-x", "-i64(x)", "i64[3] -1 0 -1"},
                  {"a < b < c", "(a < b) & (b < c)", "bool[3] 0 0 0"},
                  {"a if condition else b", "where(condition, a, b)", "bool[3] 1 0 1"},
                  {"a[mask]", "where(mask, a, b)", "bool[3] 1 0 1"},
              });
}

TEST(HintsTest, ForPyTorchsSpellings) {
  ExpectHints("a = v; b = -v; axes = [1, 0]; shape = [6]; low = 2; high = 3; axis = 0; dtype = i32",
              {
                  {"cat([a, b])", "concat([a, b])", "f16[6] 1 -2 3 -1 2 -3"},
                  {"f16([a, b])", "stack([a, b])", "f16[2, 3] 1 -2 3 -1 2 -3"},
                  {"x.permute(1, 0)", "transpose(x, axes)", "f16[3, 2] 1 4 2 5 3 6"},
                  {"x.view(6)", "reshape(x, shape)", "f16[6] 1 2 3 4 5 6"},
                  {"x.unsqueeze(0)", "expand_dims(x, axis)", "f16[1, 2, 3] 1 2 3 4 5 6"},
                  {"clamp(x, 2, 3)", "clip(x, low, high)", "f16[2, 3] 2 2 3 3 3 3"},
                  {"max(a, b)", "maximum(a, b)", "f16[3] 1 2 3"},
                  {"x.size(0)", "x.shape[axis]", "i64[] 2"},
                  {"x.numel()", "x.size", "i64[] 6"},
                  {"x.to(i32)", "x.astype(dtype)", "i32[2, 3] 1 2 3 4 5 6"},
                  {"x.abs()", "np.abs(x)", "f16[2, 3] 1 2 3 4 5 6"},
                  {"torch.relu(x)", "np.relu(x)", "f16[2, 3] 1 2 3 4 5 6"},
                  {"F.relu(x)", "np.relu(x)", "f16[2, 3] 1 2 3 4 5 6"},
                  {"math.pi", "np.pi", "f32[] 3.141592741"},
              });
  ExpectInvalid({{"sum(x, dim=0)", "write axis="},
                 {"x.mean(0, keepdim=True)", "write keepdims="},
                 {"max_pool(x, kernel_size=2)", "write size="},
                 {"torch.var(x)", "mind that it is not PyTorch's"}});
}

TEST(HintsTest, ForWhatNumPyDoesInPlaceOrToASizeThatDependsOnData) {
  ExpectHints("x = i64([2, 0, 2]); rows = 7; n = 3; start = ids[1]; shape = [0]; seed = 1",
              {
                  {"x[ids] = rows", "scatter(x, ids, rows)", "i64[3] 7 0 7"},
                  {"x[ids] += rows", "scatter_add(x, ids, rows)", "i64[3] 9 0 9"},
                  {"np.add.at(x, ids, rows)", "scatter_add(x, ids, rows)", "i64[3] 9 0 9"},
                  {"x.sort()", "x = sort(x)", "x: i64[3] 0 2 2"},
                  {"bincount(x)", "scatter_add(zeros(n, dtype=i64), x, 1)", "i64[3] 1 0 2"},
                  {"unique(x)", "sort(x)", "i64[3] 0 2 2"},
                  {"x[start:start + n]", "x[start + arange(n)]", "i64[3] 2 0 2"},
                  {"np.random.randn(0)", "normal(shape, seed)", "f32[0]"},
                  {"x[v]", "i64(ids)", "i64[2] -1 0"},
              });
  ExpectHints("mask = v > 0; k = 2", {{"nonzero(mask)", "topk(mask, k)[1]", "i64[2] 0 2"}});
}

TEST(HintsTest, ForWhatDiffersFromTheFunctionOfTheSameName) {
  ExpectHints("x = arange(8).reshape(2, 2, 2); items = [ids, ids]; values = 9",
              {
                  {"np.linalg.trace(x)", "trace(x, 0, -2, -1)", "i64[2] 3 11"},
                  {"np.linalg.diagonal(x)", "diagonal(x, 0, -2, -1)", "i64[2, 2] 0 3 4 7"},
                  {"x.flatten(1)", "x.reshape(len(x), -1)", "i64[2, 4] 0 1 2 3 4 5 6 7"},
                  {"x.int()", "i32(x)", "i32[2, 2, 2] 0 1 2 3 4 5 6 7"},
                  {"np.put(x, ids, values)", "scatter(ravel(x), ids, values).reshape(x.shape)",
                   "i64[2, 2, 2] 9 1 2 3 4 5 6 9"},
                  {"sum(items)", "sum(items, axis=0)", "i64[2] -2 0"},
                  {"sum(items)", "sum(stack(items))", "i64[] -2"},
              });
  ExpectHints("x = 2.5", {{"math.ceil(x)", "int(ceil(x))", "i64[] 3"}});
  ExpectInvalid({{"tile(x, dims=2)", "write reps="}});
}

TEST(HintsTest, NothingIsSuggestedThatWouldFail) {
  EXPECT_THAT(Outcome("x.tolist()"), HasSubstr("has no method 'tolist'\n"));
  EXPECT_THAT(Outcome("torch.fft(x)"), HasSubstr("has no torch.fft\n"));
  EXPECT_THAT(Outcome("np.subtract.outer(v, v)"), HasSubstr("has no np.subtract.outer\n"));
  EXPECT_THAT(Outcome("rms_norm(x, 1, dim=0)"), Not(HasSubstr("axis=")));
  EXPECT_THAT(Outcome("math.tau"), Not(HasSubstr("np.tau")));
}

}  // namespace
}  // namespace halfpipe
