#include "kernels/compiler/testing/examples.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/compiler/testing/interpret.h"

namespace halfpipe {
namespace {

Tensor Make(const TensorType& type, const std::vector<double>& values) {
  return Tensor::FromValues(type, values).value();
}

NamedTensors Residents() {
  NamedTensors residents;
  double place = 0;
  for (const char* name :
       {"gain", "gain.scale", "net.0.weight", "net.1.weight", "net.1.bias", "relu", "pi", "v"}) {
    residents[name] = Make({DType::kF16, {1}}, {++place});
  }
  return residents;
}

std::string Show(const Tensor& tensor) {
  std::string text = tensor.type().ToString();
  for (int64_t i = 0; i < tensor.elements(); ++i) {
    if (tensor.dtype() == DType::kI64) {
      absl::StrAppend(&text, " ", tensor.view<int64_t>()[i]);
    } else if (std::isnan(tensor.ValueAt(i))) {
      text += " nan";
    } else {
      absl::StrAppendFormat(&text, " %.11g", tensor.ValueAt(i));
    }
  }
  return text;
}

void ExpectErrors(absl::string_view code, std::initializer_list<Example> examples) {
  for (const auto& [program, expected] : examples) {
    const std::string outcome = Outcome(program);
    EXPECT_TRUE(absl::StartsWith(outcome, code) && absl::StrContains(outcome, expected))
        << program.substr(0, 200) << "\ngave " << outcome << "\nnot " << code << " with "
        << expected;
  }
}

}  // namespace

std::string Outcome(absl::string_view program) {
  const NamedTensors inputs = {{"x", Make({DType::kF16, {2, 3}}, {1, 2, 3, 4, 5, 6})},
                               {"v", Make({DType::kF16, {3}}, {1, -2, 3})},
                               {"ids", Make({DType::kI64, {2}}, {-1, 0})}};
  const absl::StatusOr<NamedTensors> outputs = InterpretProgram(program, inputs, Residents());
  if (!outputs.ok()) return outputs.status().ToString(absl::StatusToStringMode::kWithNoExtraData);
  std::string text;
  for (const auto& [name, tensor] : *outputs) {
    absl::StrAppend(&text, text.empty() ? "" : "; ", name == "result" ? "" : name + ": ",
                    Show(tensor));
  }
  return text;
}

void ExpectOutcomes(std::initializer_list<Example> examples) {
  for (const auto& [program, expected] : examples) {
    EXPECT_EQ(Outcome(program), expected) << program.substr(0, 200);
  }
}

void ExpectInvalid(std::initializer_list<Example> examples) {
  ExpectErrors("INVALID_ARGUMENT", examples);
}

void ExpectNotFound(std::initializer_list<Example> examples) {
  ExpectErrors("NOT_FOUND", examples);
}

std::string Repeat(absl::string_view text, int count) {
  std::string repeated;
  for (int i = 0; i < count; ++i) absl::StrAppend(&repeated, text);
  return repeated;
}

}  // namespace halfpipe
