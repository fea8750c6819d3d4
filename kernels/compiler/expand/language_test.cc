// What valid programs mean. testing/examples.h lists the tensors that they use.
#include <gtest/gtest.h>

#include <array>

#include "kernels/compiler/testing/examples.h"
#include "kernels/compiler/testing/interpret.h"

namespace halfpipe {
namespace {

TEST(LanguageTest, WaysOfTypingAProgram) {
  for (const char* program :
       {"y = gain + 1", "y=gain+1;", "\n\n# note\ny = gain + 1  # größe\n\n",
        "t = gain\r\ny = t + 1\r\n", "\xEF\xBB\xBFy = gain + 1", "    t = gain\n    y = t + 1\n",
        "y = (gain +  # why\n\n  1)", "y = gain + \\\n 1", "y = gain; y = y + 1.",
        "y = gain; y += 1", "y = gain\t+\t.5 + 5e-1", "y = gain + 1; t = -y; return y",
        "y = gain + 1\nreturn (y,)", "y, = [gain + 1]", "y = maximum(gain, 2,)",
        "y = gain + 1\n    # indented\n  "}) {
    EXPECT_EQ(Outcome(program), "y: f16[1] 2") << program;
  }
}

TEST(LanguageTest, TheLastStatementGivesTheOutputs) {
  ExpectOutcomes({
      {"a = 1; a + 1", "i64[] 2"},
      {"a = 1; b = 2.5", "b: f32[] 2.5"},
      {"a, (b, c) = 1, (True, v)", "a: i64[] 1; b: bool[] 1; c: f16[3] 1 -2 3"},
      {"a = 1; b = 2; a, b = b, a", "a: i64[] 2; b: i64[] 1"},
      {"a = 1; b = 2; return b, gain, b", "b: i64[] 2; gain: f16[1] 1"},
      {"a, b = x", "a: f16[3] 1 2 3; b: f16[3] 4 5 6"},
  });
}

TEST(LanguageTest, ANameIsAVariableAnInputAConstantOrAResidentTensor) {
  ExpectOutcomes({
      {"v = 7; v", "i64[] 7"},
      {"v", "f16[3] 1 -2 3"},
      {"floor(pi)", "f32[] 3"},
      {"pi = 1; pi", "i64[] 1"},
      {"relu(relu)", "f16[1] 6"},
      {"max = max(x); max(x - max)", "f16[] 0"},
  });
}

TEST(LanguageTest, DottedNames) {
  ExpectOutcomes({
      {"net.1.weight", "f16[1] 4"},
      {"net[3 - 2].bias", "f16[1] 5"},
      {"p = net[0]; p.weight.T", "f16[1] 3"},
      {"gain.scale", "f16[1] 2"},
      {"gain[0]", "f16[] 1"},
      {"gain.shape[0]", "i64[] 1"},
      {"def w(p): return p.weight\nw(net.0) * w(net.1)", "f16[1] 12"},
  });
}

TEST(LanguageTest, ConstantsFollowPython) {
  ExpectOutcomes({
      {"1 + 2 * 3 - 4", "i64[] 3"},
      {"-2 ** 2", "i64[] -4"},
      {"2 ** 3 ** 2", "i64[] 512"},
      {"2 ** -1", "f32[] 0.5"},
      {"2 ** 64 / 2 ** 62", "f32[] 4"},
      {"(-2) ** 63", "i64[] -9223372036854775808"},
      {"-9223372036854775808", "i64[] -9223372036854775808"},
      {"a, b, c, d = -7 // 2, -7 % 2, 7 // -2, 7 % -2",
       "a: i64[] -4; b: i64[] 1; c: i64[] -4; d: i64[] -1"},
      {"0x1F + 0b11 + 0o7 + 1_000", "i64[] 1041"},
      {"1 / sqrt(16)", "f32[] 0.25"},
      {"(1 + 2 ** -40 - 1) * 2 ** 40", "f32[] 1"},
      {"True + True", "i64[] 2"},
      {"(1 < 2) & ~False | False", "bool[] 1"},
      {"9007199254740993 > 9007199254740992.0", "bool[] 1"},
      {"nan != nan", "bool[] 1"},
      {"where(2 > 1, 3, 0.5)", "f32[] 3"},
      {"zeros([maximum(1, 2), clip(9, 0, 1)])", "f32[2, 1] 0 0"},
      {"-0.0", "f32[] -0"},
  });
}

TEST(LanguageTest, TypesOfResults) {
  ExpectOutcomes({
      {"f16(1) + f16(1)", "f16[] 2"},
      {"f16(1) + bf16(1)", "f32[] 2"},
      {"bf16(1) + f32(1)", "f32[] 2"},
      {"bool(1) + bool(1)", "i64[] 2"},
      {"bool(1) - bool(1)", "i64[] 0"},
      {"bool(1) * bool(1)", "i64[] 1"},
      {"maximum(bool(1), bool(0))", "bool[] 1"},
      {"bool(1) + i32(1)", "i32[] 2"},
      {"i32(1) + i64(1)", "i64[] 2"},
      {"i64(1) + bf16(1)", "bf16[] 2"},
      {"bool(1) + f16(1)", "f16[] 2"},
      {"f16(1) + 1.5", "f16[] 2.5"},
      {"i32(1) + 1", "i32[] 2"},
      {"i32(1) + 1.5", "f32[] 2.5"},
      {"bool(1) + 1", "i64[] 2"},
      {"bool(1) * 0.5", "f32[] 0.5"},
      {"i32(1) / i32(2)", "f32[] 0.5"},
      {"sqrt(i64(4))", "f32[] 2"},
      {"i32(3) ** 2.0", "f32[] 9"},
      {"floor(i32(3))", "i32[] 3"},
      {"clip(i32([1, 5]), 1.5, f16(4))", "f16[2] 1.5 4"},
      {"where(v > 0, 1, 0)", "i64[3] 1 0 1"},
      {"where(v > 0, v > 1, False)", "bool[3] 0 0 1"},
      {"f16([1]) @ bf16([2])", "f32[] 2"},
      {"concat([i32([1]), f16([2])])", "f16[2] 1 2"},
  });
}

TEST(LanguageTest, SignKeepsItsOperandsType) {
  ExpectOutcomes({
      {"sign(f16([-inf, -2, -0.0, 0, 6e-8, inf, nan]))", "f16[7] -1 -1 0 0 1 1 nan"},
      {"sign(bf16([-3, 1e-40]))", "bf16[2] -1 1"},
      {"sign(f32([-1e-45, 3e38]))", "f32[2] -1 1"},
      {"sign(i32([-2**31, 0, 7]))", "i32[3] -1 0 1"},
      {"sign(i64([-2**63, 0, 2**32, 2**63 - 1]))", "i64[4] -1 0 1 1"},
      {"sign(v > 0)", "bool[3] 1 0 1"},
      {"a, b, c = sign(-5), sign(2**100), sign(True)", "a: i64[] -1; b: i64[] 1; c: bool[] 1"},
      {"a, b, c = sign(-0.0), sign(-1e-300), sign(nan)", "a: f32[] 0; b: f32[] -1; c: f32[] nan"},
  });
}

TEST(LanguageTest, Log10) {
  ExpectOutcomes({
      {"log10(f16([1, 2, 1000, 0, -1, inf]))", "f16[6] 0 0.30102539062 3 -inf nan inf"},
      {"log10(bf16([2, 100]))", "bf16[2] 0.30078125 2"},
      {"log10(i32([1, 1000]))", "f32[2] 0 3"},
      {"(log10(1000) == 3.0) & (log10(10**30) == 30) & (log10(1e-300) == -300)", "bool[] 1"},
      {"log10(2)", "f32[] 0.30103000998"},
  });
}

TEST(LanguageTest, ABuiltInFunctionReservesNoName) {
  ExpectOutcomes({
      {"sign = v * 2; sign(sign) * sign", "f16[3] 2 4 6"},
      {"def sign(t): return t + 1\nsign(v)", "f16[3] 2 -1 4"},
      {"def flip(t, sign=-1): return t * sign\nflip(v)", "f16[3] -1 2 -3"},
  });
  const NamedTensors named = {
      {"sign", Tensor::FromValues({DType::kF32, {}}, std::array{-4.0}).value()}};
  EXPECT_EQ(InterpretProgram("sign(sign) + sign", named).value().at("result").ValueAt(0), -5);
  EXPECT_EQ(InterpretProgram("sign(sign) + sign", {}, named).value().at("result").ValueAt(0), -5);
}

TEST(LanguageTest, IntegersWrapAndAreExact) {
  ExpectOutcomes({
      {"i32(2147483647) + 1", "i32[] -2147483648"},
      {"(i32(65536) * 65536) == 0", "bool[] 1"},
      {"abs(i32(-2147483648))", "i32[] -2147483648"},
      {"i64(9223372036854775807) + 1", "i64[] -9223372036854775808"},
      {"i64([9007199254740993]) + 2", "i64[1] 9007199254740995"},
      {"i32(i64(4294967297))", "i32[] 1"},
      {"fma(i32(2), 3, relu(i32(-4)))", "i32[] 6"},
  });
}

TEST(LanguageTest, CastsRoundOnceAndSaturate) {
  ExpectOutcomes({
      {"f16(1 + 2**-11 + 2**-30)", "f16[] 1.0009765625"},
      {"bf16(i64([16842753]))", "bf16[1] 16908288"},
      {"bf16(16842753)", "bf16[] 16908288"},
      {"f16(f32([2049, 2051, 65519, 65520, -1e9]))", "f16[5] 2048 2052 65504 inf -inf"},
      {"bf16(2**-130) * 2.0**127 * 8", "bf16[] 1"},
      {"i32(f32([nan, 3e9, -3e9, -2.7]))", "i32[4] 0 2147483647 -2147483648 -2"},
      {"i32([nan, 3e9, -3e9, -2.7])", "i32[4] 0 2147483647 -2147483648 -2"},
      {"i64(f32([inf, -inf]))", "i64[2] 9223372036854775807 -9223372036854775808"},
      {"bool(f32([0, -0.0, nan, 0.5]))", "bool[4] 0 0 1 1"},
      {"f16([[], []])", "f16[2, 0]"},
      {"i32(((1, 2), [3, True]))", "i32[2, 2] 1 2 3 1"},
  });
}

TEST(LanguageTest, HalvesAreRoundedInFourPlacesOnly) {
  ExpectOutcomes({
      {"f16([60000]) * 2 / 4", "f16[1] 30000"},
      {"y = bf16([256]) + 1; z = y - 256; return y, z", "y: bf16[1] 256; z: bf16[1] 1"},
      {"bf16(bf16([256]) + 1) - 256", "bf16[1] 0"},
      {"f32(bf16([256]) + 1)", "f32[1] 257"},
      {"(bf16([[256]]) + 1).T @ bf16([[1]]) - 256", "bf16[1, 1] 0"},
      {"bf16([[256, 1]]) @ bf16([[1], [1]]) - 256", "bf16[1, 1] 1"},
      {"bf16([256]) + 1 == f32([256])", "bool[1] 1"},
      {"isinf(f16([60000, 1]) * 2)", "bool[2] 1 0"},
      {"isfinite(f16([60000, 1]) * 2)", "bool[2] 0 1"},
      {"f16([0.1, 0.2]) == 0.1", "bool[2] 1 0"},
      {"f32(bf16([1]) * 257)", "f32[1] 257"},
      {"f32(bf16([0]) + i32([257]))", "f32[1] 257"},
      {"max(concat([bf16([256]) + 1, bf16([0])])) - 256", "bf16[] 1"},
      // Rounding the nearest f32 to this result would give 1.0078125.
      {"exp(f16([0.007297515869140625]))", "f16[1] 1.0068359375"},
  });
}

TEST(LanguageTest, FloatArithmeticIsDoneAsWritten) {
  ExpectOutcomes({
      {"1 / -f16([0, -0.0])", "f16[2] -inf inf"},
      {"0 * f16([nan, inf, -1])", "f16[3] nan nan -0"},
      {"f16([-inf, -0.0]) ** 0.5", "f16[2] inf 0"},
      {"f32(2**24) + 1 + 1", "f32[] 16777216"},
      {"a = f32(4097); b, c = a * a - 16785408, fma(a, a, -16785408)", "b: f32[] 0; c: f32[] 1"},
      {"round(f16([0.5, 1.5, 2.5, -0.5]))", "f16[4] 0 2 2 -0"},
      {"maximum(f16([nan, 1]), f16([1, nan]))", "f16[2] nan nan"},
      {"clip(f16([nan, -5, 5]), -1, 1)", "f16[3] nan -1 1"},
      {"clip(v, None, 2)", "f16[3] 1 -2 2"},
      {"relu(f16([nan, -1]))", "f16[2] nan 0"},
      {"gelu(f32([inf, -inf]))", "f32[2] inf -0"},
      {"arcsin(f16(1)) == asin(f16(1))", "bool[] 1"},
  });
}

TEST(LanguageTest, OperatorsBroadcast) {
  ExpectOutcomes({
      {"x - v", "f16[2, 3] 0 4 0 3 7 3"},
      {"v[:, None] * i32([1, 10])", "f16[3, 2] 1 10 -2 -20 3 30"},
      {"zeros([3, 0]) + f16([1])", "f32[3, 0]"},
      {"(v >= 1) & ~(v > 1) | (v < -1)", "bool[3] 1 1 0"},
      {"(v <= 1) != (v == 3)", "bool[3] 1 1 1"},
      {"2 ** -v", "f16[3] 0.5 4 0.125"},
      {"y = v; y *= 2; y -= 1; y /= 2; y **= 2", "y: f16[3] 0.25 6.25 6.25"},
  });
}

TEST(LanguageTest, ProductsFollowMatmul) {
  ExpectOutcomes({
      {"v @ v", "f16[] 14"},
      {"x @ v", "f16[2] 6 12"},
      {"v @ x.T", "f16[2] 6 12"},
      {"x @ x.mT", "f16[2, 2] 14 32 32 77"},
      {"x[:, None, None] @ x[:, :, None]", "f16[2, 2, 1, 1] 14 32 32 77"},
      {"v @ x[:, :, None]", "f16[2, 1] 6 12"},
      {"x[:, :0] @ x.T[:0]", "f16[2, 2] 0 0 0 0"},
      {"2 * x @ v + 1", "f16[2] 13 25"},
  });
}

TEST(LanguageTest, Reductions) {
  ExpectOutcomes({
      {"sum(x)", "f16[] 21"},
      {"sum(x, axis=0)", "f16[3] 5 7 9"},
      {"sum(x, -1, True)", "f16[2, 1] 6 15"},
      {"sum(x, axis=[])", "f16[2, 3] 1 2 3 4 5 6"},
      {"sum(reshape(arange(8), [2, 2, 2]), axis=(2, 0), keepdims=True)", "i64[1, 2, 1] 10 18"},
      {"sum(x > 2)", "i64[] 4"},
      {"sum(zeros([0, 2]), axis=0)", "f32[2] 0 0"},
      {"mean(zeros([0]))", "f32[] nan"},
      {"mean(i32([1, 2]))", "f32[] 1.5"},
      {"mean(f16([60000, 60000, 60000]))", "f16[] 60000"},
      {"max(x, axis=1)", "f16[2] 3 6"},
      {"max(f16([1, nan, 2]))", "f16[] nan"},
      {"max(v > 2)", "bool[] 1"},
      {"min(ids)", "i64[] -1"},
      {"max(zeros([0, 2]), axis=1)", "f32[0]"},
      {"argmax(x)", "i64[] 5"},
      {"argmax(x, keepdims=True)", "i64[1, 1] 5"},
      {"argmax(x * v, axis=0)", "i64[3] 1 0 1"},
      {"argmax(f16([3, 9, 9]))", "i64[] 1"},
      {"argmax(f16([inf, nan, nan]))", "i64[] 1"},
      {"argmin(x * v, axis=0, keepdims=True)", "i64[1, 3] 0 1 0"},
      {"argmin(f16([-inf, nan, nan]))", "i64[] 1"},
      {"argmin(v > 0)", "i64[] 1"},
  });
}

TEST(LanguageTest, Rows) {
  ExpectOutcomes({
      {"softmax(f16([[60000, 60000], [-inf, 3], [-inf, -inf]]))", "f16[3, 2] 0.5 0.5 0 1 0 0"},
      {"softmax(f16([[1, -inf], [1, 0]]), axis=0)", "f16[2, 2] 0.5 0 0.5 1"},
      {"softmax(f16([nan, 1]))", "f16[2] nan nan"},
      {"softmax(zeros([2, 0]))", "f32[2, 0]"},
      {"log_softmax(f16([1000, 0, -inf]))", "f16[3] 0 -1000 -inf"},
      {"layer_norm(f16([[1, 5], [4, 0]]), f16([2, 3]), 1, eps=0)", "f16[2, 2] -1 4 3 -2"},
      {"layer_norm(f16([7, 7, 7]), 1, 0, eps=1e-12)", "f16[3] 0 0 0"},
      {"layer_norm(f32([16777214, 16777215]), 1, 0, eps=0)", "f32[2] -1 1"},
      {"layer_norm(bf16([3e38, 3e38]), 1, 0)", "bf16[2] 0 0"},
      {"rms_norm(f16([60000, -60000]), 2)", "f16[2] 2 -2"},
      {"rms_norm(bf16([3e38, -3e38]), 1)", "bf16[2] 1 -1"},
      {"rms_norm(f16([3, 3]), 5, eps=16)", "f16[2] 3 3"},
      {"a, i = topk(x * v, 2)", "a: f16[2, 2] 9 1 18 4; i: i64[2, 2] 2 0 2 0"},
      {"topk(f16([1, inf, nan, 1]), 4)[1]", "i64[4] 2 1 0 3"},
      {"topk(f16([-inf, -inf, 5, -inf]), 3)[1]", "i64[3] 2 0 1"},
      {"topk(i64([9007199254740992, 9007199254740993]), 1)[0]", "i64[1] 9007199254740993"},
      {"topk(x, 0)[0]", "f16[2, 0]"},
  });
}

TEST(LanguageTest, ShapesAndGenerators) {
  ExpectOutcomes({
      {"reshape(x.T, (-1,))", "f16[6] 1 4 2 5 3 6"},
      {"reshape(gain, [])", "f16[] 1"},
      {"reshape(x, x.shape[::-1] + (1,))", "f16[3, 2, 1] 1 2 3 4 5 6"},
      {"transpose(x[None], [2, 0, -2])", "f16[3, 1, 2] 1 4 2 5 3 6"},
      {"v.T", "f16[3] 1 -2 3"},
      {"concat([x, v[None]])", "f16[3, 3] 1 2 3 4 5 6 1 -2 3"},
      {"concat((x[:, 2:], x[:, :0], x[:, :1]), axis=-1)", "f16[2, 2] 3 1 6 4"},
      {"rows, columns = x.shape", "columns: i64[] 3; rows: i64[] 2"},
      {"arange(3)", "i64[3] 0 1 2"},
      {"arange(2, 4)", "i64[2] 2 3"},
      {"arange(5, -2, -3)", "i64[3] 5 2 -1"},
      {"arange(3, 1)", "i64[0]"},
      {"ones(2) + zeros([1, 1])", "f32[1, 2] 1 1"},
      {"ones([2**20, 2**20])[5, :2]", "f32[2] 1 1"},
  });
}

TEST(LanguageTest, Indexing) {
  ExpectOutcomes({
      {"x[1, -1]", "f16[] 6"},
      {"x[..., 1]", "f16[2] 2 5"},
      {"x[None, :, None, 0]", "f16[1, 2, 1] 1 4"},
      {"x[::-1, ::2]", "f16[2, 2] 4 6 1 3"},
      {"v[-100:100]", "f16[3] 1 -2 3"},
      {"v[100:-100:-2]", "f16[2] 3 1"},
      {"v[2:1]", "f16[0]"},
      {"v[::-9223372036854775808]", "f16[1] 3"},
      {"x[ids]", "f16[2, 3] 4 5 6 1 2 3"},
      {"x.T[i32([[2], [0]])]", "f16[2, 1, 2] 3 6 1 4"},
      {"v[argmax(v)]", "f16[] 3"},
      {"take_along_axis(x, ids[:, None])", "f16[2, 1] 3 4"},
      {"take_along_axis(x, ids[:, None], axis=0)", "f16[2, 3] 4 5 6 1 2 3"},
      {"v[ids - 3]", "OUT_OF_RANGE: index -4 is outside a table of length 3"},
      {"v[:0][ids]", "OUT_OF_RANGE: index -1 is outside a table of length 0"},
  });
}

TEST(LanguageTest, DeclarationsBindSizes) {
  ExpectOutcomes({
      {"x: f16[B, 3]\nids: i64[B]\nB * 10", "i64[] 20"},
      {"net[0].weight: f16[N]\nN", "i64[] 1"},
      {"s = sum(x)\ns: f16[]\ns", "f16[] 21"},
      {"def size(t):\n  t: f16[N]\n  return N\nsize(v) + size(gain)", "i64[] 4"},
  });
}

TEST(LanguageTest, FunctionsAndLoopsAreExpanded) {
  ExpectOutcomes({
      {"def f(a, b=2):\n    return a - b, a\ny, z = f(b=1, a=5)", "y: i64[] 4; z: i64[] 5"},
      {"def f(a, b=2): return a - b\nf(f(9))", "i64[] 5"},
      {"def f(): return k\nk = 1; a = f(); k = 2; a * 10 + f()", "i64[] 12"},
      {"k = 1\ndef f():\n  k = 2\n  return k\nf() * 10 + k", "i64[] 21"},
      {"def f(a):\n  def g(b): return a * b\n  return g(3)\nf(2)", "i64[] 6"},
      {"def exp(a): return a\nexp(1)", "i64[] 1"},
      {"def f():\n  for i in range(3, 9):\n    return i\nf() + f()", "i64[] 6"},
      {"t = 0.0\nfor i in range(2):\n  t += net[i].weight\nt", "f16[1] 7"},
      {"t = 0\nfor i in range(4):\n  for j in range(i, 0, -1): t += j\nt", "i64[] 10"},
      {"t = 1\nfor i in range(0): t = 2\nt", "i64[] 1"},
      {"for i in range(3): i *= 2\ni", "i64[] 4"},
      {"all = []\nfor i in range(2): all += [v[i:i + 1]]\nconcat(all)", "f16[2] 1 -2"},
  });
}

}  // namespace
}  // namespace halfpipe
