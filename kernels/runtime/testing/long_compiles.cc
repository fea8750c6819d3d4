#include "kernels/runtime/testing/long_compiles.h"

#include <bit>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace halfpipe {
namespace {

// `count` copies of `text`, each with its number in place of '#'.
std::string Numbered(absl::string_view text, int count) {
  std::string all;
  for (int i = 0; i < count; ++i) all += absl::StrReplaceAll(text, {{"#", absl::StrCat(i)}});
  return all;
}

std::string LongName() { return std::string(900, 'n'); }

// Each line of `body` is indented.
std::string Loop(int turns, absl::string_view body) {
  return absl::StrCat("for i in range(", turns, "):\n ", absl::StrReplaceAll(body, {{"\n", "\n "}}),
                      "\n");
}

}  // namespace

std::vector<LongCompile> LongCompiles(int size) {
  const int doublings = std::bit_width(static_cast<unsigned>(size)) + 4;
  const std::string long_list = "a = [1]\n" + Loop(doublings, "a += a");
  const std::string long_name = LongName();
  return {
      {"a long literal", "f16([" + Numbered("1,", 25 * size) + "])"},
      {"many statements", Numbered("a#=1\n", 4 * size)},
      {"many functions", Numbered("def f#():0\n", 3 * size) + "1"},
      {"many declarations", Numbered("x:f16[A,B]\n", 4 * size) + "1"},
      {"many slices", "def f():x[" + Numbered(":,", 25 * size) + "]\n1"},
      {"many outputs", Numbered("a#,", 4 * size) + absl::StrCat("=arange(", 4 * size, ")")},
      {"a list that doubles", long_list + "1"},
      {"copies of a list", long_list + Numbered("b# = a[::-1]\n", 6) + "1"},
      {"literals of a list", long_list + "concat([" + Numbered("i32(a) + #,", 6) + "])"},
      {"many small lists", "a = []\n" + Loop(5 * size, "a += [[i, (i,)]]") + "1"},
      {"a loop over constants", "t = 0\n" + Loop(5 * size, "t = (t * 31 + i) % 1000003") + "t"},
      {"many long names", Loop(size, "p = " + long_name + "[i].w") + "1"},
      {"a misspelt name", Numbered("v#" + long_name + "#=1\n", size / 20) + "w" + long_name + "w",
       false},
      {"a chain of operations", Loop(2 * size, "x = x * x + i") + "x"},
      {"a chain of views", "y = x + 1\n" + Loop(4 * size, "y = y.T") + "y"},
      {"a chain of products", Loop(2 * size, "x = relu(x @ x)") + "x"},
      {"a chain of norms", Loop(size, "x = softmax(layer_norm(x, 2, 1), axis=0)") + "x"},
      {"a chain of long rows", "y = f32(arange(10000))\n" + Loop(size, "y = softmax(y)") + "y"},
      {"a chain of rankings", Loop(2 * size, "x = topk(x.T, 8)[0]") + "x"},
      {"a long concat", "a = []\n" + Loop(2 * size, "a += [x * i]") + "concat(a)"},
      {"a concat of one part", "a = [x + 1]\n" + Loop(doublings - 3, "a += a") + "concat(a)"},
      {"slices that double at each step",
       "y = f32(arange(2 ** 40))\n" + Loop(size, "y = y[i * i + 1:] + y[:-i * i - 1]") + "y[:2]"},
      {"a value that is computed in each user",
       "m = f32(arange(8192))\nm = m * m[:, None]\n" + Loop(30, "m = m * 1.5 + i") + "a = []\n" +
           Loop(size / 4, "a += [sum(m[:1] * 0 + m + i, axis=1)]") + "concat(a)"},
  };
}

InputTypes LongCompileInputs() { return {{"x", {DType::kF16, {8, 8}}}}; }

FakeResidents LongCompileResidents(int size) {
  FakeResidents residents;
  for (int i = 0; i < size; ++i)
    residents.types[absl::StrCat(LongName(), ".", i, ".w")] = {DType::kF16, {8}};
  return residents;
}

}  // namespace halfpipe
