#include "kernels/runtime/testing/device_suite.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>
#include <span>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/compiler/testing/random_program.h"
#include "kernels/ops/testing.h"
#include "kernels/runtime/execution.h"
#include "kernels/runtime/run.h"

namespace halfpipe {
namespace {

using enum DType;
using testing::HasSubstr;

std::string FirstBeyond(double tolerance, const Tensor& got, const Tensor& want) {
  if (tolerance == 0 || got.type() != want.type()) return FirstDifference(got, want);
  for (int64_t i = 0; i < got.elements(); ++i) {
    if (!(std::abs(got.ValueAt(i) - want.ValueAt(i)) <= tolerance)) {
      return absl::StrCat("element ", i, " is ", got.ValueAt(i), ", not ", want.ValueAt(i));
    }
  }
  return "";
}

TileResult RunUntilBlocked(Execution& execution) {
  TileResult turn = TileResult::kRan;
  while (turn == TileResult::kRan) turn = execution.RunTile(0);
  return turn;
}

}  // namespace

DeviceSuite::DeviceSuite() : device_(GetParam().make()) {}

void DeviceSuite::ExpectAsInterpreted(const std::string& text, const NamedTensors& inputs,
                                      double tolerance) {
  std::string trace = text;
  for (const auto& [name, input] : inputs) {
    absl::StrAppend(&trace, "\n  ", name, ": ", input.type().ToString());
  }
  SCOPED_TRACE(trace);
  const absl::StatusOr<NamedTensors> want = InterpretProgram(text, inputs);
  ASSERT_TRUE(want.ok()) << want.status();
  for (const Delivery delivery : {Delivery::kKeep, Delivery::kStream}) {
    const absl::StatusOr<NamedTensors> got = RunProgram(device(), text, inputs, delivery);
    ASSERT_TRUE(got.ok()) << got.status();
    for (const auto& [name, output] : *want) {
      ASSERT_EQ(FirstBeyond(tolerance, got->at(name), output), "") << "in " << name;
    }
  }
}

TEST_P(DeviceSuite, RandomProgramsMatchTheInterpreter) {
  for (int seed = 0; seed < GetParam().random_programs && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const RandomProgram program = MakeRandomProgram(seed, {.max_size = seed % 4 == 3 ? 70 : 7});
    ExpectAsInterpreted(program.text, program.inputs);
  }
}

TEST_P(DeviceSuite, BroadcastsAndWritesSeveralOutputs) {
  for (const int64_t width : {3, 67}) {
    ExpectAsInterpreted("t = a * row + column; u = bf16(t); v = t > 0; return t, u, v",
                        {{"a", RandomReals({kF16, {37, width}}, 1)},
                         {"row", RandomReals({kF16, {width}}, 2)},
                         {"column", RandomReals({kF16, {37, 1}}, 3)}});
  }
}

TEST_P(DeviceSuite, MultipliesEveryLayoutAndEdge) {
  struct Sizes {
    int64_t m, n, k;
  };
  for (const auto [m, n, k] : {Sizes{1, 70, 33}, {7, 1, 40}, {13, 35, 5}, {40, 67, 130}}) {
    for (const DType dtype : {kF16, kBf16, kF32}) {
      const auto matrix = [&](int64_t rows, int64_t columns) {
        return RandomIntegers({dtype, {rows, columns}}, rows + 2 * columns);
      };
      ExpectAsInterpreted(
          "p = a @ b; q = a @ bt.T; r = at.T @ b; s = at.T @ bt.T; return p, q, r, s",
          {{"a", matrix(m, k)}, {"at", matrix(k, m)}, {"b", matrix(k, n)}, {"bt", matrix(n, k)}});
    }
  }
}

TEST_P(DeviceSuite, RunsAFeedForwardBlock) {
  ExpectAsInterpreted("y = relu(x @ up.T + b) @ down.T + x",
                      {{"x", RandomIntegers({kF16, {3, 50, 24}}, 1)},
                       {"up", RandomIntegers({kF16, {72, 24}}, 2)},
                       {"b", RandomIntegers({kF16, {72}}, 3)},
                       {"down", RandomIntegers({kF16, {24, 72}}, 4)}});
}

TEST_P(DeviceSuite, RunsCausalAttention) {
  const TensorType type{kF32, {2, 19, 3, 8}};
  ExpectAsInterpreted(
      "def heads(x): return transpose(x, [0, 2, 1, 3])\n"
      "seen = arange(19)[:, None] >= arange(19)\n"
      "y = softmax(where(seen, heads(q) @ transpose(k, [0, 2, 3, 1]) * 0.35, -inf)) @ heads(v)\n",
      {{"q", RandomReals(type, 1)}, {"k", RandomReals(type, 2)}, {"v", RandomReals(type, 3)}},
      1e-5);
}

TEST_P(DeviceSuite, ReducesShortAndLongRowsAlongEitherAxis) {
  for (const Shape& shape : {Shape{300, 3}, Shape{33, 100}, Shape{2, 9001}}) {
    ExpectAsInterpreted("a = sum(x, axis=1); b = max(x, axis=0); c = sum(x); return a, b, c",
                        {{"x", RandomIntegers({kF32, shape}, 1)}});
    ExpectAsInterpreted("y = layer_norm(x, 2, 1)", {{"x", RandomReals({kF32, shape}, 2)}}, 1e-4);
  }
}

TEST_P(DeviceSuite, KeepsIntegersExact) {
  const auto vector = [](DType dtype, const auto& values) {
    return Tensor::FromBytes({dtype, {std::ssize(values)}}, std::as_bytes(std::span(values)))
        .value();
  };
  const NamedTensors inputs = {{"n", vector(kI64, AwkwardIntegers())},
                               {"x", vector(kF32, AwkwardFloats())}};
  for (const char* program :
       {"m = n[:, None]; a, b, c, d = n // m, n % m, i32(n) // i32(m), i32(n) % i32(m)",
        "a, b, c, d, e = n // 10, n % -7, 1000 // n, n ** 5, i32(n) ** 3",
        "m = n[:, None]; a, b, c, d, e = m < x, x <= m, m == f32(n), m != bf16(n), n > 1.7e9",
        "y = x[:, None]; a, b, c = x // y, x % y, f16(x) % 2.5"}) {
    ExpectAsInterpreted(program, inputs);
  }
  for (const Shape& shape : {Shape{70, 5}, Shape{2, 9001}}) {
    ExpectAsInterpreted(
        "t = k + 2000000001; a, b, c, d = sum(t), sum(t, 0), mean(t, 1), argmin(t, 1)",
        {{"k", RandomIntegers({kI32, shape}, 1)}});
    ExpectAsInterpreted("t = k + 2**40; a, b = mean(t, 0), mean(t, 1)",
                        {{"k", RandomIntegers({kI64, shape}, 2)}});
  }
}

TEST_P(DeviceSuite, RanksWithTiesToTheLowestIndex) {
  const NamedTensors inputs = {{"q", RandomIntegers({kF16, {3, 8}}, 1)},
                               {"corpus", RandomIntegers({kF16, {5000, 8}}, 2)}};
  ExpectAsInterpreted("s, i = topk(f32(q @ corpus.T), 10); return s, i", inputs);
  ExpectAsInterpreted("s, i = topk(corpus.T, 300); return s, i", inputs);
}

TEST_P(DeviceSuite, GathersAndChecksEachIndex) {
  const Tensor table = RandomReals({kF16, {7, 40}}, 1);
  ExpectAsInterpreted("y = t[i] * 2", {{"t", table}, {"i", RandomIntegers({kI64, {5, 3}}, 2, 6)}});
  for (const double index : {7, -8}) {
    const Tensor bad = Tensor::FromValues({kI64, {2}}, std::vector{0, index}).value();
    const absl::Status status =
        RunProgram(device(), "y = t[i] * 2", {{"t", table}, {"i", bad}}).status();
    EXPECT_EQ(status.code(), absl::StatusCode::kOutOfRange);
    EXPECT_THAT(std::string(status.message()), HasSubstr(absl::StrCat("index ", index)));
  }
}

TEST_P(DeviceSuite, ReturnsInputsLiteralsAndEmptyTensors) {
  ExpectAsInterpreted(
      "a = x; b = reshape(x, [6]); c = f16([1, 2]); d = x[:0] + 1; return a, b, c, d",
      {{"x", RandomReals({kF16, {2, 3}}, 1)}});
}

TEST_P(DeviceSuite, ReadsTensorsOfDifferentLengthsFromOneStorage) {
  const Tensor all = RandomIntegers({kF32, {9, 50}}, 1);
  const std::shared_ptr<Storage> storage = TensorHandle(all).storage();
  // The shortest goes first, so a device that kept a copy of only its rows would fail the others.
  for (const int64_t rows : {2, 9, 5}) {
    const NamedTensors inputs = {{"x", all.Slice(0, {rows, 50})}};
    Job job = MakeJob("y = sum(x, axis=1)", inputs).value();
    job.arguments[0] = {.handle = TensorHandle({kF32, {rows, 50}}, storage), .resident = true};
    EXPECT_EQ(FirstDifference(RunToEnd(device(), job).value().at(0),
                              InterpretProgram("y = sum(x, axis=1)", inputs)->at("y")),
              "");
  }
}

TEST_P(DeviceSuite, ReadsNoInputBeforeItArrives) {
  const Tensor x = RandomIntegers({kF32, {600, 500}}, 1);
  Tensor room = Tensor::Allocate(x.type()).value();
  std::ranges::fill(room.mutable_view<float>(), NAN);
  Job job = MakeJob("y = x + 1", {{"x", room}}).value();
  job.arguments[0].arriving = true;
  Execution execution(device(), job, {});
  for (int64_t arrived = 0; arrived < x.elements();) {
    ASSERT_EQ(RunUntilBlocked(execution), TileResult::kWaitingForCaller);
    const int64_t count = std::min<int64_t>(70'001, x.elements() - arrived);
    std::ranges::copy(x.view<float>().subspan(arrived, count),
                      &room.mutable_view<float>()[arrived]);
    execution.InputArrived(0, arrived += count);
  }
  ASSERT_EQ(RunUntilBlocked(execution), TileResult::kFinished);
  ASSERT_TRUE(execution.status().ok()) << execution.status();
  EXPECT_EQ(FirstDifference(execution.result(0).Host().value(),
                            InterpretProgram("y = x + 1", {{"x", x}})->at("y")),
            "");
}

TEST_P(DeviceSuite, StopsForAReaderThatTakesNothing) {
  const Job job = MakeJob("y = arange(2 ** 36) + 1", {}, Delivery::kStream).value();
  EXPECT_LT(device().EstimateJob(job).host_bytes, int64_t{1} << 30);
  Execution execution(device(), job, {});
  ASSERT_EQ(RunUntilBlocked(execution), TileResult::kWaitingForCaller);
  const Piece piece = execution.TakePiece().value_or(Piece());
  ASSERT_GT(piece.elements.elements(), 0);
  EXPECT_EQ(piece.elements.view<int64_t>().back(), piece.elements.elements());

  execution.Cancel(absl::CancelledError("enough"));
  EXPECT_EQ(RunUntilBlocked(execution), TileResult::kFinished);
  EXPECT_EQ(execution.status(), absl::CancelledError("enough"));
}

}  // namespace halfpipe
