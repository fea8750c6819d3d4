// What invalid programs are told. testing/examples.h lists the tensors that they use.
#include <gtest/gtest.h>

#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/compiler/expand/compile.h"
#include "kernels/compiler/testing/examples.h"
#include "kernels/compiler/testing/fake_residents.h"

namespace halfpipe {
namespace {

TEST(ErrorsTest, ACaretPointsAtTheOperator) {
  EXPECT_EQ(Outcome("y = x\nz = y + x.T  # oops"),
            "INVALID_ARGUMENT: 2:7: cannot broadcast f16[2, 3] and f16[3, 2]\n"
            "  z = y + x.T  # oops\n"
            "        ^");
}

TEST(ErrorsTest, CallSitesAndLoopValuesAreNamed) {
  EXPECT_EQ(Outcome("def row(t, n):\n"
                    "    return t[n]\n"
                    "for i in range(5):\n"
                    "    y = row(x, i)\n"
                    "return y"),
            "INVALID_ARGUMENT: 2:13: index 2 is out of range for axis 0 of f16[2, 3]\n"
            "      return t[n]\n"
            "              ^\n"
            "in row(), called at 4:9\n"
            "with i = 2 in the loop at 3:1");
}

TEST(ErrorsTest, PositionsCountEveryKindOfLine) {
  ExpectInvalid({
      {"\xEF\xBB\xBFx @ x", ": 1:3: "},
      {"a = 1\r\n\r\n# é\r\nx @ x", ": 4:3: "},
      {"y = (x\n  @ x)", ": 2:3: "},
      {"y = x\n\nz = (x +", ": 3:5: '(' is never closed"},
      {"\ty = x @ x", "\n   y = x @ x\n         ^"},
  });
}

TEST(ErrorsTest, ALongLineIsClippedAroundTheCaret) {
  const std::string gap(50'000, ' ');
  const std::string margin(80, ' ');
  EXPECT_EQ(
      Outcome("x" + gap + "+" + gap + "x.T"),
      absl::StrCat("INVALID_ARGUMENT: 1:50002: cannot broadcast f16[2, 3] and f16[3, 2]\n  ...",
                   margin, "+", margin.substr(1), "...\n     ", margin, "^"));
}

TEST(ErrorsTest, AMessageIsShortAndValidText) {
  const std::string name(1000, 'n');
  std::string deep = absl::StrCat("def ", name, "0(): return ", name, "\n");
  for (int i = 1; i < 150; ++i) {
    absl::StrAppend(&deep, "def ", name, i, "(): return ", name, i - 1, "()\n");
  }
  absl::StrAppend(&deep, name, "149()");
  const absl::Status status = Compile(deep, {}, FakeResidents()).status();
  EXPECT_LE(status.message().size(), 2048);
  ExpectNotFound({{deep, "\n... and 142 more\n"}, {deep, "called at 151:1"}});
  ExpectInvalid({{"x @ x  # é \xFF\x1B", "# é ??\n"}});
}

TEST(ErrorsTest, Syntax) {
  ExpectInvalid({
      {"", "the program is empty"},
      {"# nothing\n", "the program is empty"},
      {"y = x +", "1:8: expected a value, not the end of the line"},
      {"y = x x", "1:7: expected the end of the statement"},
      {"y = z = x", "1:7: "},
      {"y = x)", "')' closes nothing"},
      {"y = [x)", "')' cannot close '['"},
      {"y = 2x", "'2x' is not a number"},
      {"y = 1__0", "is not a number"},
      {"y = 1e", "is not a number"},
      {"y = 007", "cannot start with 0"},
      {"y = 'a'", "must be a tensor or a number, not the string 'a'"},
      {"y = 'a", "this string is never closed"},
      {"'\\n'", "no backslash"},
      {"'''A note'''", "a comment starts with #"},
      {"y = 1 if x.ndim", "expected 'else'"},
      {"y = [x x for i in [1]]", "expected 'for'"},
      {"sum(x for i in [1])", "no generators"},
      {"größe = 1", "1:3: this character is not ASCII"},
      {std::string("y = \0", 5), "control character 0x00"},
      {"a = 1\n  b = 2", "2:3: this line is indented"},
      {"for i in range(2):\n    a = 1\n  b = 2", "3:3: this indentation"},
      {"def f():\ny = 1", "an indented block"},
      {"def f(a, a): return a\n1", "two parameters"},
      {"def f(a=1, b): return a\n1", "without a default"},
      {"sum(axis=0, x)", "without a name"},
      {"x[0] = 1", "only a plain name can be assigned"},
  });
}

TEST(ErrorsTest, PythonOutsideTheSubsetGetsAdvice) {
  ExpectInvalid({
      {"y = x if x else 0", "where(condition, a, b)"},
      {"x > 1 and x < 3", "(a) & (b)"},
      {"1 < x < 3", "cannot be chained"},
      {"x ^ 2", "a ** b"},
      {"import torch", "built in"},
      {"max(x, x)", "maximum(a, b)"},
      {"x[x > 1]", "where(mask, a, b)"},
      {"topk(x, 1) + 1", "unpack"},
  });
}

TEST(ErrorsTest, TheLastStatementMustGiveOutputs) {
  ExpectInvalid({
      {"x: f16[2, 3]", "the last statement"},
      {"for i in range(2): y = x", "the last statement"},
      {"def f(): return x", "the last statement"},
      {"return x + 1", "each output needs a name"},
      {"return x; y = x", "must be the last statement"},
      {"for i in range(2): return x", "must be the last statement"},
      {"x, v", "write 'return a, b'"},
      {"topk(v, 1)", "a tuple of 2 items"},
      {"def f(): y = x\nf()", "not None"},
      {"a, b = v", "cannot unpack f16[3] into 2 names"},
  });
}

TEST(ErrorsTest, TypesThatNeedACast) {
  ExpectInvalid({
      {"i32(x) + 3000000000", "i64(x)"},
      {"i32(x) * -3000000000", "i64(x)"},
      {"i32([1, 3000000000])", "does not fit i32"},
      {"where(x > 1, i32(x), 2**31)", "does not fit i32"},
      {"-(x > 1)", "-i64(x)"},
      {"ids ** -1", "a constant exponent from 0 up"},
      {"ids ** 2**64", "a constant exponent from 0 up"},
      {"2 ** ids", "a constant exponent from 0 up"},
      {"~x", "bool(x)"},
      {"x[v]", "indices must be integers"},
  });
}

TEST(ErrorsTest, Constants) {
  ExpectInvalid({
      {"1 / 0", "division by zero"},
      {"1.0 / -0.0", "division by zero"},
      {"1 // 0", "division by zero"},
      {"1 % 0", "division by zero"},
      {"0 ** -1", "division by zero"},
      {"9223372036854775808", "does not fit i64"},
      {"99999999999999999999999", "does not fit i64"},
      {"2**62 * 2", "does not fit i64"},
      {"-9223372036854775808 // -1", "does not fit i64"},
      {"7.0 // 0", "division by zero"},
      {"7 % -0.0", "division by zero"},
      {"f16([[1, 2], [3]])", "ragged"},
      {"f16([1, [2]])", "must be a number"},
      {"f16([gain])", "only constants"},
  });
}

TEST(ErrorsTest, ShapesAxesAndIndices) {
  ExpectInvalid({
      {"x @ x", "f16[2, 3] @ f16[2, 3]: the inner sizes are 3 and 2; is a .T missing?"},
      {"x @ 2", "at least one axis"},
      {"ones([2, 1, 1]) @ ones([3, 1, 1])", "batch axes"},
      {"x[None].T", ".mT"},
      {"v.mT", "at least 2 axes"},
      {"sum(x, axis=2)", "axis 2 is out of range for f16[2, 3]"},
      {"sum(x, axis=[0, -2])", "repeats axis 0"},
      {"sum(x, axis=0.0)", "integer"},
      {"sum(x, keepdims=x)", "True or False"},
      {"argmax(x, axis=[0])", "must be an integer"},
      {"max(x[:0])", "empty axis"},
      {"argmax(x[:0], axis=0)", "empty axis"},
      {"layer_norm(x, ids, 0)", "f16[2, 3] and i64[2]"},
      {"layer_norm(1.0, 1, 0)", "out of range"},
      {"rms_norm(x, 1, eps=gain)", "eps must be a constant"},
      {"topk(x, 4)", "k is 4, but must be from 0 to 3"},
      {"topk(x, -1)", "k is -1"},
      {"reshape(x, [4])", "cannot reshape f16[2, 3] to [4]"},
      {"reshape(x, [4, -1])", "no multiple of 4"},
      {"reshape(x, [-1, -1])", "only one size"},
      {"reshape(x, [-2, -3])", "cannot reshape"},
      {"reshape(x[:0], [0, -1])", "any size"},
      {"transpose(x, [0])", "every axis"},
      {"concat([x, x.T])", "cannot join f16[2, 3] and f16[3, 2]"},
      {"concat([])", "a list of tensors"},
      {"x[0, 0, 0]", "too many indices"},
      {"v[-4]", "index -4 is out of range"},
      {"v[::0]", "step cannot be 0"},
      {"v[1.0]", "an index must be"},
      {"x[..., ...]", "only one '...'"},
      {"take_along_axis(x, ids)", "same number of axes"},
      {"x.shape[2]", "out of range"},
      {"arange(0, 3, 0)", "step cannot be 0"},
      {"arange(ids[0])", "integer constant"},
      {"zeros([-1])", "-1"},
  });
}

TEST(ErrorsTest, CallsAndDeclarations) {
  ExpectInvalid({
      {"exp(x, x)", "exp(): it takes 1 argument, not 2"},
      {"layer_norm(x, v)", "'bias' is missing"},
      {"sum(x, dim=0)", "no parameter is named 'dim'"},
      {"sum(x, 0, axis=0)", "given twice"},
      {"def f(a): return f(a)\nf(x)", "no recursion"},
      {"def f(a): return g(a)\ndef g(a): return f(a)\nf(x)", "no recursion"},
      {"y = f(x)\ndef f(a): return a\ny", "its def must come first"},
      {"for i in range(ids[0]): y = x\ny", "integer constant"},
      {"x: bf16[2, 3]\nx", "'x' is f16[2, 3] but is declared bf16[2, 3]"},
      {"x: f16[B]\nx", "declared f16[B]"},
      {"x: f16[B, 4]\nx", "declared f16[B, 4]"},
      {"x: f16[B, B]\nx", "where B is 2"},
      {"x: half[2, 3]\nx", "f16, bf16"},
      {"x: f16\nx", "sizes in brackets"},
  });
}

TEST(ErrorsTest, TheNearestNameIsSuggested) {
  ExpectInvalid({
      {"gleu(x)", "no function is named 'gleu'; the nearest is 'gelu'"},
      {"def attend(a): return a\natend(x)", "the nearest is 'attend'"},
  });
  ExpectNotFound({
      {"x * gian",
       "1:5: 'gian' is no variable, input or resident tensor; the nearest name is 'gain'"},
      {"x[idz]", "the nearest name is 'ids'"},
      {"total = x; totl", "the nearest name is 'total'"},
      {"net.1.wieght.T", "1:7: 'net.1.wieght' is no variable"},
      {"net.1.wieght.T", "the nearest name is 'net.1.weight'"},
      {"nte[1].bias", "the nearest name is 'net.1.bias'"},
      {"for i in range(3): p = net[i]\nx", "'net.2' is no variable"},
      {"net.1 + 1", "such as 'net.1.bias'"},
      {"x.real", "has only .T, .mT, .shape"},
      {"x.sum", "a method needs its parentheses"},
      {"x.astype(np.float64)", "the widest float type is f32"},
      {"x == true", "the nearest name is 'True'"},
      {"k = 1\ndef f():\n  k += 1\n  return k\nf()", "'k' has no value yet"},
  });
}

TEST(LimitsTest, TextAndNames) {
  const std::string longest = "1" + std::string((1 << 20) - 1, ' ');
  const std::string name(1024, 'n');
  ExpectOutcomes({{longest, "i64[] 1"}, {name + " = 1; " + name, "i64[] 1"}});
  ExpectInvalid({{longest + " ", "1 MiB"}, {name + "n = 1", "1024"}, {"net." + name, "1024"}});
}

std::string NestedLoops(int depth) {
  std::string text;
  for (int i = 0; i < depth; ++i) text += std::string(i, ' ') + "for i in range(1):\n";
  return text + std::string(depth, ' ') + "y = 1\ny";
}

std::string NestedCalls(int depth, absl::string_view calls_each = "") {
  std::string text = "def f1(): return 1\n";
  for (int i = 2; i <= depth; ++i) {
    absl::StrAppend(&text, "def f", i, "(): return f", i - 1, "()");
    if (!calls_each.empty()) absl::StrAppend(&text, calls_each, "f", i - 1, "()");
    text += "\n";
  }
  return absl::StrCat(text, "f", depth, "()");
}

TEST(LimitsTest, Nesting) {
  ExpectOutcomes({
      {Repeat("abs(", 200) + "1" + Repeat(")", 200), "i64[] 1"},
      {Repeat("-", 200) + "1", "i64[] 1"},
      {NestedLoops(200), "i64[] 1"},
      {NestedCalls(200), "i64[] 1"},
  });
  ExpectInvalid({
      {Repeat("(", 201) + "1" + Repeat(")", 201), "more than 200 deep"},
      {Repeat("[", 100'000), "more than 200 deep"},
      {Repeat("-", 201) + "1", "more than 200 deep"},
      {NestedLoops(201), "more than 200 deep"},
      {NestedCalls(201), "more than 200 deep"},
      {"a = 1\nfor i in range(201): a = [a]\n1", "more than 200 deep"},
  });
}

TEST(LimitsTest, AChainIsNotNesting) {
  ExpectOutcomes({
      {"f32(0)" + Repeat(" + 1", 30'000), "f32[] 30000"},
      {"1" + Repeat(" ** 1", 30'000), "i64[] 1"},
      {"v" + Repeat("[::-1]", 30'000) + " * 2", "f16[3] 2 -4 6"},
  });
}

TEST(LimitsTest, OperationsAndLoopTurns) {
  const std::string most = "y = gain\nfor i in range(100000): y = -y\n";
  ExpectOutcomes({{most + "y", "f16[1] 1"}});
  ExpectInvalid({
      {most + "-y", "100000 operations"},
      {"for i in range(100001): y = 1\ny", "100000 loop turns"},
      {"for i in range(400):\n  for j in range(400): y = 1\ny", "100000 loop turns"},
      {"for i in range(-2**62 * 2, 2**62): y = 1\ny", "100000 loop turns"},
  });
}

TEST(LimitsTest, ExponentialExpansionEnds) {
  ExpectInvalid({
      {NestedCalls(60, " * "), "steps"},
      {"a = [1]\nfor i in range(60): a += a\n1", "a list may hold"},
      {"a = [1]\nfor i in range(60): a = [a, a]\nf16(a)", "a list may hold"},
  });
}

TEST(LimitsTest, RankAndElements) {
  ExpectOutcomes(
      {{"gain[None, None, None, None, None, None, None]", "f16[1, 1, 1, 1, 1, 1, 1, 1] 1"}});
  ExpectInvalid({
      {"x[None, None, None, None, None, None, None]", "rank"},
      {"zeros([1, 1, 1, 1, 1, 1, 1, 1, 1])", "rank"},
      {"f16([[[[[[[[[1]]]]]]]]])", "rank"},
      {"x[i64([[[[[[[[1]]]]]]]])]", "rank"},
      {"zeros([2**20, 2**20 + 1])", "2^40"},
      {"zeros([2**62, 2**62, 0])", "2^40"},
      {"arange(2**40 + 1)", "2^40"},
      {"ones([2**21, 1]) * ones([2**20])", "2^40"},
      {"ones([2**21, 1]) @ ones([1, 2**20])", "2^40"},
      {"concat([ones([2**40]), ones([1])])", "2^40"},
      {"ones([1, 2**30])[arange(2**11)]", "2^40"},
  });
}

}  // namespace
}  // namespace halfpipe
