// What the fuzzers of the file formats check.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <span>

#include "halfpipe/tensor_file.h"

namespace halfpipe {

inline void Require(bool condition, const char* promise) {
  if (condition) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

// `parse` is ParseNpy, ParseNpz or ParseSafetensors. `inflation` is the most that the format's
// compression expands its bytes by.
inline void FuzzReader(decltype(ParseNpy)& parse, std::span<const uint8_t> input,
                       int64_t inflation = 1) {
  const std::span<const std::byte> bytes = std::as_bytes(input);
  int64_t reserved = 0;
  const auto reserve = [&](const std::string&, const TensorType& type) {
    // Widening one byte to an i32 is the most that a tensor grows.
    reserved += type.bytes();
    Require(reserved <= 4 * inflation * std::ssize(bytes),
            "a header cannot claim more than the file holds");
    return absl::OkStatus();
  };
  const absl::StatusOr<TensorFile> stored = parse(bytes, {.reserve = reserve});
  const absl::StatusOr<TensorFile> narrowed = parse(bytes, {.float_dtype = DType::kBf16});
  Require(stored.ok() == narrowed.ok(), "converting floats does not change what is valid");
  if (!stored.ok()) {
    const absl::string_view message = stored.status().message();
    Require(absl::IsInvalidArgument(stored.status()), "a damaged file is INVALID_ARGUMENT");
    Require(!message.empty() && message.size() <= 2048, "the message is short");
    Require(std::ranges::none_of(message, [](unsigned char c) { return c < ' '; }),
            "the message holds no control character");
    return;
  }
  const auto shape_of = [](const FileTensor& entry) { return entry.tensor.shape(); };
  Require(std::ranges::equal(stored->tensors, narrowed->tensors, {}, shape_of, shape_of),
          "converting floats keeps every shape");
  for (const FileTensor& entry : stored->tensors) {
    const Tensor& tensor = entry.tensor;
    Require(CheckShape(tensor.shape()).ok(), "shapes are within the limits");
    reserved -= tensor.bytes();
    if (tensor.dtype() != DType::kBool) continue;
    Require(std::ranges::all_of(tensor.view<uint8_t>(), [](uint8_t byte) { return byte <= 1; }),
            "a bool is 0 or 1");
  }
  Require(reserved == 0, "exactly what is loaded was reserved");
}

}  // namespace halfpipe
