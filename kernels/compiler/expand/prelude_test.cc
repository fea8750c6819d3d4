// How the prelude looks from a program. tests/test_library.py compares its functions with NumPy's.
#include <gtest/gtest.h>

#include <fstream>
#include <iterator>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "kernels/compiler/library/builtins.h"
#include "kernels/compiler/testing/examples.h"

namespace halfpipe {
namespace {

// As in "sum(x, axis=None, keepdims=False, dtype=None)".
std::string SignatureWithDefaults(const language::Builtin& builtin) {
  CompileMeter meter;
  const language::GraphBuilder graph(meter);
  const size_t required = builtin.parameters.size() - builtin.defaults.size();
  std::string text = absl::StrCat(builtin.name, "(");
  for (size_t i = 0; i < builtin.parameters.size(); ++i) {
    absl::StrAppend(&text, i == 0 ? "" : ", ", language::SignatureOf({&builtin.parameters[i], 1}));
    if (i >= required)
      absl::StrAppend(&text, "=", AsWritten(graph, builtin.defaults[i - required]));
  }
  return absl::StrReplaceAll(text, {{"e-0", "e-"}}) + ")";
}

TEST(PreludeTest, TheReferenceHasEveryFunction) {
  std::ifstream file(HALFPIPE_REFERENCE_PAGE);
  const std::string page(std::istreambuf_iterator<char>(file), {});
  for (const language::Builtin* builtin : language::AllBuiltins()) {
    const std::string row = absl::StrCat("\n| `", SignatureWithDefaults(*builtin), "` |");
    EXPECT_TRUE(absl::StrContains(page, row)) << "docs/functions.md lacks the row" << row;
  }
}

TEST(PreludeTest, AnErrorIsAtTheCallersLineAndInItsTerms) {
  EXPECT_EQ(Outcome("def spread(t):\n    return t.std(axis=5)\nspread(x)"),
            "INVALID_ARGUMENT: 2:14: std(f16[2, 3], axis=5): axis 5 is out of range for f16[2, 3], "
            "which has 2 axes\n"
            "      return t.std(axis=5)\n"
            "               ^\n"
            "in spread(), called at 3:1");
  ExpectInvalid({
      {"pad(x, [(1, 1)] * 3)", "pad(f16[2, 3], [(1, 1), (1, 1), (1, 1)]): pad_width must be"},
      {"pad(x, -1)", "pad(f16[2, 3], -1): a width cannot be negative"},
      {"pad(x, 1, mode='mean')", "mode='mean'): mode must be 'constant'"},
      {"split(x, 2, 1)", "split(f16[2, 3], 2, 1): an axis of size 3 has no 2 equal parts"},
      {"squeeze(x, 0)", "axis 0 has size 2, not 1"},
      {"moveaxis(x, 0, 2)", "moveaxis(f16[2, 3], 0, 2): axis 2 is out of range for 2 axes"},
      {"flip(x, (0, -2))", "repeats axis 0"},
      {"repeat(v, ids)", "would depend on data"},
      {"one_hot(ids)", "give num_classes"},
      {"norm(x, 1)", "give one axis"},
      {"searchsorted(x, v)", "searchsorted(f16[2, 3], f16[3]): the sorted tensor must have one"},
      {"normal([2], v)", "the seed must be one integer, not f16[3]"},
      {"zeros(2, dtype=3)", "dtype must be f16"},
      {"x.reshape(4, -1)", "reshape(f16[2, 3], 4, -1): cannot reshape f16[2, 3] to [4, -1]"},
      {"var()", "var(): the argument 'a' is missing"},
  });
}

TEST(PreludeTest, ItsKernelsNameTheShapes) {
  ExpectInvalid({
      {"cumsum(x, 2)", "axis 2 is out of range for f16[2, 3]"},
      {"stack([x, v])", "cannot stack f16[2, 3] and f16[3]"},
      {"stack([x], 3)", "axis 3 is out of range for a stack of f16[2, 3]"},
      {"scatter(x, ids, ids)", "f16[2, 3] at the ids i64[2]: rows of [2] do not broadcast"},
      {"scatter(x, (0, 3), 0)", "index 3 is out of range for axis 1 of f16[2, 3]"},
      {"scatter(x, v, 0)", "ids must be integers"},
      {"scatter_add(ids, 0, 0.5)", "would drop its fractions"},
      {"x[ids, arange(3)]", "f16[2, 3] with i64[2] and i64[3]: the indices do not broadcast"},
      {"einsum('ij,jk', x, x)", "'ij,jk' to f16[2, 3] and f16[2, 3]: the subscripts need one '->'"},
      {"einsum('ij,jk->ik', x, x)", "'j' has the sizes 3 and 2"},
      {"einsum('ii->i', x)", "'i' has the sizes 2 and 3"},
      {"einsum('i->i', x)", "'i' does not label the 2 axes of f16[2, 3]"},
      {"einsum('ij->k', x)", "each label of the output"},
      {"einsum('ij->ii', x)", "each label of the output"},
      {"einsum('...j->j', x)", "the output needs '...' too"},
      {"einsum('i1->i', x)", "only letters"},
      {"einsum('i,i->', v)", "are for 2 operands"},
      {"conv(x[None], x[None, :1])", "f16[1, 2, 3] with f16[1, 1, 3]: x has 2 channels"},
      {"conv(x[None], x[None], groups=3)", "groups is 3"},
      {"conv(x[None], x[None], stride=0)", "stride must be from 1"},
      {"conv(x[None], x[None], padding=-1)", "padding must be from 0"},
      {"conv(x[None], x[None], padding=(1, 1))", "padding must be one integer, not [1, 1]"},
      {"conv(x[None], x[None], dilation=2)", "the window spans 5 positions"},
      {"conv(x, x)", "x must be [N, C, L]"},
      {"max_pool(x[None], 2, padding=2)", "f16[1, 2, 3]: a padding of 2 is more than half"},
      {"avg_pool(v, 2)", "cannot pool f16[3]"},
  });
}

TEST(PreludeTest, EveryIndexIsChecked) {
  for (const char* program :
       {"x[[0], [3]]", "x[[1], [-4]]", "x[[2], [-3]]", "one_hot([-1], 3)", "one_hot([3], 3)",
        "take(x, [6])", "scatter(v, [3], 0)", "scatter(x, ([0], [3]), 0)"}) {
    EXPECT_TRUE(absl::StartsWith(Outcome(program), "OUT_OF_RANGE")) << program;
  }
}

TEST(PreludeTest, ItAndAProgramShareNoNames) {
  ExpectOutcomes({
      {"def mean(t): return 0\nvar(ids)", "f32[] 0.25"},
      {"def var(t): return 7\nvar(ids) + np.var(ids) + ids.var()", "f32[] 7.5"},
      {"pi = 0; inf = 0; f32 = 0\nzeros(1) + nan_to_num(f16([1]))", "f32[1] 1"},
      {"a = 5\nflip(ids)[0] + a", "i64[] 5"},
  });
  ExpectInvalid({{"_axis(0, 1)", "no function is named '_axis'"}});
}

TEST(PreludeTest, BytesMoveAsTheyAreAndComputeAsI32) {
  ExpectOutcomes({
      {"pad(u8([255]), 1)[::-1]", "u8[3] 0 255 0"},
      {"scatter(i8([1, 2]), 0, -128)", "i8[2] -128 2"},
      {"u8([255]) + u8([1])", "i32[1] 256"},
      {"-i8([-128])", "i32[1] 128"},
      {"concat([u8([255]), i8([-1])])", "i32[2] 255 -1"},
      {"max(u8([255]))", "i32[] 255"},
      {"u8(i32([257, -1]))", "u8[2] 1 255"},
      {"i8(i64([128, -129]))", "i8[2] -128 127"},
      {"i8(f32([200, -200, nan, -1.9]))", "i8[4] 127 -128 0 -1"},
  });
  ExpectInvalid({{"u8([256])", "256 does not fit u8"}});
}

TEST(PreludeTest, TheLimitsHoldThroughIt) {
  // A call counts as one operation, whatever it expands to.
  ExpectOutcomes(
      {{"y = ids\nfor i in range(60000): y = negative(negative(1)) * y\ny", "i64[2] -1 0"}});
  ExpectInvalid({
      {"split(ones(2**39), 2**39)", "limit"},
      {"diff(ones(2**39), 2**38)", "limit"},
      {"[v for i in range(400) for j in range(400)]", "100000 loop turns"},
      {"a = [1]\nfor i in a: a.append(i)\n1", "100000 loop turns"},
      {"a = [1]\na.append(a)\n1", "an item of another list"},
      {"[0] * 2**40", "a list may hold"},
      {"list(range(2**40))", "a list may hold"},
      {"list(ones(2**39))", "limit"},
      {"a = [0] * 2**20\n[*a, *a]", "a list may hold"},
      {"a = [0] * 2**19\nfor i in range(999): b = 1 in a\n1", "steps"},
      {"tile(ones(2**30), 2**30)", "2^40"},
      {"pad(v, 2**60)", "2^40"},
      {"einsum('i,j->ij', ones(2**30), ones(2**30))", "2^40"},
      {"einsum('" + Repeat("i,", 32) + "i->', *[v] * 33)", "1 to 32 operands"},
      {"einsum('abcde,fghij->abcdefghij', *[ones([1] * 5)] * 2)", "rank"},
      {"stack([ones([1] * 8)])", "rank"},
  });
}

}  // namespace
}  // namespace halfpipe
