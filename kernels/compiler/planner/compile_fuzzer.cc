// Compiles any text, and plans it if it is a program. The tensors have the names that the
// language's tests use, so that their programs serve as seeds.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "kernels/compiler/plan/describe.h"
#include "kernels/compiler/plan/plan.h"
#include "kernels/compiler/planner/make_plan.h"
#include "kernels/compiler/syntax/fixed_limits.h"
#include "kernels/compiler/testing/fake_residents.h"
#include "kernels/compiler/testing/interpret.h"

namespace halfpipe {
namespace {

// Larger graphs reach no more code, and would take most of the time.
constexpr size_t kMostPlannedNodes = 2000;

void Require(bool condition, absl::string_view promise) {
  if (condition) return;
  std::fprintf(stderr, "broken promise: %s\n", std::string(promise).c_str());
  std::abort();
}

void CheckError(const absl::Status& status) {
  const absl::string_view message = status.message();
  Require(absl::IsInvalidArgument(status) || absl::IsNotFound(status), "the error is the caller's");
  Require(message.size() <= language::kMaxMessageBytes, "the message is short");
  Require(absl::StrContains(message, " ^"), "the message has a caret");
  Require(std::ranges::none_of(message, [](unsigned char c) { return c < ' ' && c != '\n'; }),
          "the message holds no control character");
}

// The planner verifies each step itself, with debug checks.
void CheckPlan(const Graph& graph) {
  const Plan plan = MakePlan(graph);
  Require(plan.outputs.size() == graph.outputs.size(), "every output is planned");
  for (size_t i = 0; i < plan.outputs.size(); ++i) {
    const Plan::Output& output = plan.outputs[i];
    Require(output.type == HintOf(graph.nodes[graph.outputs[i].node].type),
            "an output keeps its type");
    Require(plan.buffers[output.buffer].bytes() == output.type.bytes(), "an output is a buffer");
  }
  Require(std::ssize(DescribeKernels(plan)) == plan.kernel_count(), "each kernel is described");
}

void Fuzz(absl::string_view text) {
  static const InputTypes inputs = {{"x", {DType::kF16, {2, 3}}},
                                    {"v", {DType::kF16, {3}}},
                                    {"ids", {DType::kI64, {2}}},
                                    {"h", {DType::kBf16, {2, 130, 48}}}};
  static const FakeResidents residents({{"gain", {DType::kF16, {1}}},
                                        {"gain.scale", {DType::kF32, {}}},
                                        {"net.0.weight", {DType::kBf16, {48, 48}}},
                                        {"net.1.weight", {DType::kF16, {5000, 48}}},
                                        {"net.1.bias", {DType::kF32, {48}}}});
  const absl::StatusOr<Graph> graph = Compile(text, inputs, residents);
  if (!graph.ok()) return CheckError(graph.status());
  const absl::Status sound = CheckGraph(*graph);
  Require(sound.ok(), sound.message());
  if (graph->nodes.size() <= kMostPlannedNodes) CheckPlan(*graph);
}

// Byte mutations seldom leave a valid program, so this replaces a number, or wraps a name in an
// operation.
std::string MutateWord(std::string text, std::minstd_rand& random) {
  static const std::vector<std::string> numbers =
      absl::StrSplit("0 1 -1 2 3 7 48 0.5 2**20 2**31 2**40 2**62 None", ' ');
  static const std::vector<std::string> forms = absl::StrSplit(
      "$.mT;$[::-1];$[None];$[0];$[1:];$[..., :2];$[ids];f16($);f32($);i32($);exp($);($ + $);"
      "($ > 1);($ @ $.mT);($ * ones([7, 1, 1]));($ + arange($.shape[-1]));sum($, 0);"
      "max($, -1, True);softmax($, 0);rms_norm($, 1);argmax($, -1);topk($, 2)[0];transpose($);"
      "reshape($, [2, -1]);concat([$, $]);concat([-$, $], -1);take_along_axis($, i64($));"
      "attention($, $, $);attention($[None], $[None], concat([$[:1], $[1:]])[None], causal=True);"
      // Python, while compiling
      "($ if $.ndim > 1 and not 0 else -$);($.size or $);stack([$ * i for i in range(3) if i != "
      "1]);"
      "[a for _, (a, b) in enumerate(zip($, $))][0];$.reshape(*$.shape, 1);len($);($.dtype in "
      "(f16, u8));"
      // The library
      "u8($);$.astype(np.int8);($ ^ 1);$.sum(-1);np.var($, 0);prod($, "
      "0);logsumexp($);any($);norm($);"
      "cumsum($, 0);sort($);argsort($, 0);topk($, 1, 0, False)[1];isin($, ids);searchsorted(v, $);"
      "split($, 2)[1];moveaxis($, 0, -1);repeat($, 2, 0);tile($, 2);roll($, 1, 0);pad($, (1, "
      "2));tril($);"
      "diagonal($);one_hot(ids, 3);$[:, ids];$[ids, ..., ids];$[[0, 1]];scatter($, ids, 1);"
      "scatter_add($, ids, $[0]);normal($.shape, 1);einsum('...ij,...kj->...ik', $, $);"
      "einsum('i...,i...,i...->...', $, $, $);dot($, $.mT);conv($[None], $[None], 1, 1);"
      "conv(h, h[:, :65, :3], 2, 1, 2, 2);max_pool($, 2, 1, 1);avg_pool($[None], (1, 2))",
      ';');
  const auto in_word = [&](size_t i) { return absl::ascii_isalnum(text[i]) || text[i] == '_'; };
  size_t start = random() % (text.size() + 1);
  while (start < text.size() && !in_word(start)) ++start;
  size_t end = start;
  while (start > 0 && in_word(start - 1)) --start;
  while (in_word(end)) ++end;
  const std::vector<std::string>& choices = absl::ascii_isdigit(text[start]) ? numbers : forms;
  const std::string word = text.substr(start, end - start);
  return text.replace(start, word.size(),
                      absl::StrReplaceAll(choices[random() % choices.size()], {{"$", word}}));
}

}  // namespace
}  // namespace halfpipe

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned int seed) {
  std::minstd_rand random(seed);
  if (random() % 3 == 0) return LLVMFuzzerMutate(data, size, max_size);
  const std::string text = halfpipe::MutateWord({data, data + size}, random);
  return text.copy(reinterpret_cast<char*>(data), max_size);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  halfpipe::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
