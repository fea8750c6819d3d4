// The tests of DeviceSuite that compare `attention` with its plain definition.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/runtime/testing/device_suite.h"

namespace halfpipe {
namespace {

using enum DType;
using testing::ElementsAre;
using testing::IsNan;

constexpr float kInfinite = std::numeric_limits<float>::infinity();

// Draws a call, with operands of any type that reach it through all kinds of view.
class RandomAttention {
 public:
  explicit RandomAttention(int seed) : random_(seed + 1) {
    const int64_t batch = OneOf({1, 1, 2});
    const int64_t groups = OneOf({1, 2, 3});
    const int64_t heads = groups * OneOf({1, 1, 2, 3});
    const int64_t queries = OneOf({1, 1, 2, 7, 13, 50, 100});
    int64_t keys = OneOf<int64_t>({1, 5, queries, queries, 64, 255, 256, 257, 600});
    const int64_t depth = OneOf({1, 3, 8, 20, 64, 67});
    const int64_t width = OneOf({1, 5, 16, 33, 64, 80});
    // The definition is slow.
    while (batch * heads * queries * keys * (depth + width + 50) > 4'000'000) keys /= 2;

    const DType dtype = AnyFloat();
    const auto type = [&] { return OneIn(4) ? AnyFloat() : dtype; };
    const auto maybe_broadcast = [&](int64_t size) { return OneIn(3) ? 1 : size; };
    std::vector<std::string> arguments = {Viewed(type(), {batch, heads, queries, depth})};
    arguments.push_back(InParts(type(), {maybe_broadcast(batch), groups, keys, depth}).text);
    const Operand values = InParts(type(), {maybe_broadcast(batch), groups, keys, width});
    arguments.push_back(values.text);
    value_type = values.dtype;
    if (OneIn(2)) {
      Shape shape = {batch, heads, queries, keys};
      for (int64_t& size : shape) size = maybe_broadcast(size);
      arguments.push_back("mask=" + Viewed(OneIn(2) ? kBool : AnyFloat(), shape));
    }
    if (OneIn(2)) arguments.emplace_back("causal=True");
    if (OneIn(3)) arguments.push_back(absl::StrCat("scale=", OneOf({-0.5, 0.0, 2.0})));

    program = absl::StrCat("y = f32(attention(", absl::StrJoin(arguments, ", "), "))\n");
    if (OneIn(4)) absl::StrAppend(&program, "y = y * ", Viewed(kF16, {1, heads, 1, width}), "\n");
    if (OneIn(4)) absl::StrAppend(&program, "y = transpose(y, [0, 2, 1, 3])\n");
    absl::StrAppend(&program, "return y");
  }

  std::string program;
  NamedTensors inputs;
  DType value_type = kF32;

 private:
  struct Operand {
    std::string text;
    DType dtype;
  };

  bool OneIn(int count) { return random_() % count == 0; }
  template <typename T>
  T OneOf(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }
  DType AnyFloat() { return OneOf({kF16, kF16, kBf16, kF32}); }

  std::string Input(DType dtype, const Shape& shape) {
    std::string name = absl::StrCat("x", inputs.size());
    if (dtype != kBool) {
      inputs[name] = RandomReals({dtype, shape}, random_() / 2);
      return name;
    }
    const double share = OneOf({0.01, 0.5, 0.99});
    std::vector<double> visible(ElementCount(shape));
    for (double& value : visible) value = std::bernoulli_distribution(share)(random_) ? 1 : 0;
    inputs[name] = Tensor::FromValues({dtype, shape}, visible).value();
    return name;
  }

  std::string Viewed(DType dtype, const Shape& s) {
    switch (random_() % 8) {
      case 0:
        return Input(dtype, {s[0], s[1], s[3], s[2]}) + ".mT";
      case 1:
        return "transpose(" + Input(dtype, {s[0], s[2], s[1], s[3]}) + ", [0, 2, 1, 3])";
      case 2:
        return Input(dtype, {s[0], s[1], s[2], 2 * s[3]}) + "[..., 1::2]";
      case 3:
        return Input(dtype, s) + "[:, ::-1, ::-1]";
      default:
        return Input(dtype, s);
    }
  }

  Operand InParts(DType dtype, Shape shape) {
    std::vector<std::string> parts;
    DType promoted = dtype;
    int64_t left = shape[2];
    for (int more = OneOf({0, 0, 1, 3}); left > 0; --more, left -= shape[2]) {
      shape[2] = more == 0 ? left : 1 + static_cast<int64_t>(random_() % left);
      const DType own = OneIn(8) ? AnyFloat() : dtype;
      promoted = parts.empty() || own == promoted ? own : kF32;
      parts.push_back(Viewed(own, shape));
    }
    if (parts.size() == 1) return {parts[0], promoted};
    return {absl::StrCat("concat([", absl::StrJoin(parts, ", "), "], axis=2)"), promoted};
  }

  std::mt19937 random_;
};

// The program's `y`, which must be f32.
std::vector<float> AttentionResult(Device& device, const std::string& program,
                                   const NamedTensors& inputs = {}) {
  const absl::StatusOr<NamedTensors> outputs = RunProgram(device, program, inputs);
  EXPECT_EQ(outputs.status(), absl::OkStatus()) << program;
  if (!outputs.ok()) return {};
  const std::span<const float> y = outputs->at("y").view<float>();
  return {y.begin(), y.end()};
}

}  // namespace

TEST_P(DeviceSuite, RandomAttentionIsAsDefined) {
  for (int seed = 0; seed < std::min(GetParam().random_programs / 3, 100); ++seed) {
    const RandomAttention call(seed);
    const double tolerance =
        AttentionTolerance(GetParam().rounds_attention_weights ? call.value_type : kF32);
    ASSERT_NO_FATAL_FAILURE(ExpectAsInterpreted(call.program, call.inputs, tolerance)) << seed;
  }
}

TEST_P(DeviceSuite, WeightsStayF32ForValuesThatAreOnlyStoredIn16Bits) {
  const TensorType type = {kBf16, {2, 9, 16}};
  ExpectAsInterpreted(
      "y = attention(q, k, f32(v), scale=1)",
      {{"q", RandomReals(type, 1)}, {"k", RandomReals(type, 2)}, {"v", RandomReals(type, 3)}},
      AttentionTolerance(kF32));
}

// In the tests below there are 600 keys, so that a special one may be in any of several blocks.

TEST_P(DeviceSuite, AttendsToKeysThatAreJoinedAlongHeadsOrBatches) {
  const NamedTensors inputs = {{"q", RandomReals({kF32, {3, 6, 4, 5}}, 1)},
                               {"t", RandomReals({kF32, {3, 3, 7, 5}}, 2)},
                               {"bias", RandomReals({kF32, {3, 6, 1, 7}}, 3)}};
  const std::string text =
      "k = concat([t[:, 2:], -t[:, :2]], axis=1); v = concat([t[1:], t[:1] * 2])\n"
      "y = attention(q, k, v, mask=bias, causal=True)";
  const Tensor want = InterpretProgram(text, inputs).value().at("y");
  const Tensor got =
      RunProgram(device(), text, inputs, Delivery::kKeep, {.least_loaded_concat_bytes = 0})
          .value()
          .at("y");
  for (int64_t i = 0; i < want.elements(); ++i)
    ASSERT_NEAR(got.ValueAt(i), want.ValueAt(i), 1e-5) << i;
}

TEST_P(DeviceSuite, AttentionSurvivesHugeScores) {
  const NamedTensors inputs = {{"k", RandomReals({kF32, {1, 600, 1}}, 1)},
                               {"v", RandomReals({kF32, {1, 600, 1}}, 2)}};
  const std::span<const float> keys = inputs.at("k").view<float>();
  const std::span<const float> values = inputs.at("v").view<float>();
  const auto [lowest, highest] = std::ranges::minmax_element(keys);
  EXPECT_THAT(AttentionResult(device(), "y = attention(f32([[[3e38], [-3e38]]]), k, v)", inputs),
              ElementsAre(values[highest - keys.begin()], values[lowest - keys.begin()]));
}

TEST_P(DeviceSuite, AQueryThatSeesNoKeyGetsZeros) {
  const NamedTensors inputs = {{"q", RandomReals({kF32, {1, 3, 2}}, 1)},
                               {"k", RandomReals({kF32, {1, 600, 2}}, 2)},
                               {"v", RandomReals({kF32, {1, 600, 1}}, 3)}};
  const std::span<const float> values = inputs.at("v").view<float>();
  const std::string seen = "seen = arange(600) == i64([[599], [-1], [0]])\n";
  for (const char* mask : {"seen", "where(seen, f32(-3e38), -inf)"}) {
    EXPECT_THAT(
        AttentionResult(device(), absl::StrCat(seen, "y = attention(q, k, v, mask=", mask, ")"),
                        inputs),
        ElementsAre(values[599], 0, values[0]));
  }
  EXPECT_THAT(
      AttentionResult(device(), "y = attention(q, k[:, :1], v[:, :1], causal=True)", inputs),
      ElementsAre(0, 0, values[0]));
}

TEST_P(DeviceSuite, AttentionPropagatesWhatIsNotFinite) {
  const auto with = [&](const std::string& name, int64_t index, float value) {
    NamedTensors inputs = {{"q", RandomReals({kF32, {1, 2, 1}}, 1)},
                           {"k", RandomReals({kF32, {1, 600, 1}}, 2)},
                           {"v", RandomReals({kF32, {1, 600, 1}}, 3)},
                           {"bias", RandomReals({kF32, {600}}, 4)}};
    inputs[name].mutable_view<float>()[index] = value;
    return AttentionResult(device(), "y = attention(q, k, v, mask=bias)", inputs);
  };
  EXPECT_THAT(with("q", 1, NAN), ElementsAre(testing::Not(IsNan()), IsNan()));
  for (const int64_t key : {0, 300, 599}) {
    SCOPED_TRACE(key);
    for (const char* name : {"k", "v", "bias"}) {
      EXPECT_THAT(with(name, key, NAN), ElementsAre(IsNan(), IsNan())) << name;
    }
    EXPECT_THAT(with("bias", key, kInfinite), ElementsAre(IsNan(), IsNan()));
    EXPECT_THAT(with("v", key, -kInfinite), ElementsAre(-kInfinite, -kInfinite));
  }
}

}  // namespace halfpipe
