#include "proto/convert.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"

namespace halfpipe {
namespace {

// From here on, two integers can share one double.
constexpr int64_t kFirstInexactInteger = int64_t{1} << 53;
// Below this, copying costs less than the allocations that taking over a buffer needs.
constexpr int64_t kWorthTakingBytes = 4096;

std::string Shown(absl::string_view text) {
  constexpr size_t kMostBytes = 128;
  return absl::StrCat("'", absl::CHexEscape(text.substr(0, kMostBytes)),
                      text.size() > kMostBytes ? "...'" : "'");
}

absl::Status About(absl::string_view name, const absl::Status& status) {
  return {status.code(), absl::StrCat("tensor ", Shown(name), ": ", status.message())};
}

template <typename... Parts>
absl::Status Invalid(absl::string_view name, const Parts&... parts) {
  return About(name, absl::InvalidArgumentError(absl::StrCat(parts...)));
}

absl::Status InexactIntegerError(absl::string_view name) {
  return About(name, absl::OutOfRangeError("an i64 of 2^53 or more in size is not exact as a "
                                           "double in `values`; use `data`"));
}

template <typename Message>
absl::StatusOr<TensorType> TypeOf(absl::string_view name, const Message& message) {
  const absl::StatusOr<DType> dtype = ParseDType(message.dtype());
  if (!dtype.ok()) {
    return Invalid(name, "the dtype ", Shown(message.dtype()),
                   " is not f16, bf16, f32, i32, i64, bool, u8 or i8");
  }
  if (message.shape_size() > kMaxRank) {
    return Invalid(name, "its rank is ", message.shape_size(), ", and the limit is ", kMaxRank);
  }
  TensorType type{*dtype, Shape(message.shape().begin(), message.shape().end())};
  if (const absl::Status shape = CheckShape(type.shape); !shape.ok()) return About(name, shape);
  return type;
}

template <typename Message>
void SetType(const TensorType& type, Message& message) {
  const absl::string_view dtype = DTypeName(type.dtype);
  message.set_dtype(dtype.data(), dtype.size());
  message.mutable_shape()->Assign(type.shape.begin(), type.shape.end());
}

// The type of a message that holds all of its elements.
absl::StatusOr<TensorType> WholeTypeOf(absl::string_view name, const v1::Tensor& message) {
  HP_ASSIGN_OR_RETURN(const TensorForm form, FormOf(name, message));
  if (form == TensorForm::kResident) return Invalid(name, "needs elements, not `resident`");
  HP_ASSIGN_OR_RETURN(TensorType type, TypeOf(name, message));
  if (!message.values().empty()) {
    if (message.values_size() == type.elements()) return type;
    return Invalid(name, type.ToString(), " has ", type.elements(), " elements, but `values` has ",
                   message.values_size());
  }
  if (std::cmp_equal(message.data().size(), type.bytes())) return type;
  return Invalid(name, type.ToString(), " takes ", type.bytes(), " bytes, but `data` has ",
                 message.data().size(),
                 form == TensorForm::kTypeOnly ? " and there are no `values`" : "");
}

// Kernels count on a bool being 0 or 1.
void CopyElements(DType dtype, const std::string& from, std::byte* to) {
  if (dtype == DType::kBool) {
    std::ranges::transform(from, to, [](char byte) { return static_cast<std::byte>(byte != 0); });
  } else if (!from.empty()) {
    std::memcpy(to, from.data(), from.size());
  }
}

absl::StatusOr<Tensor> RoundValues(absl::string_view name, TensorType type,
                                   const google::protobuf::RepeatedField<double>& field) {
  const std::span<const double> values(field.data(), static_cast<size_t>(field.size()));
  // Values outside the range of i64 are left for FromValues() to refuse.
  const auto inexact = [](double value) {
    return std::abs(value) >= static_cast<double>(kFirstInexactInteger) &&
           std::abs(value) <= 0x1p63;
  };
  if (type.dtype == DType::kI64 && std::ranges::any_of(values, inexact)) {
    return InexactIntegerError(name);
  }
  absl::StatusOr<Tensor> tensor = Tensor::FromValues(std::move(type), values);
  if (!tensor.ok()) return About(name, tensor.status());
  return tensor;
}

}  // namespace

absl::StatusOr<TensorForm> FormOf(absl::string_view name, const v1::Tensor& message) {
  const bool data = !message.data().empty();
  const bool values = !message.values().empty();
  if (data && values) return Invalid(name, "has both `data` and `values`");
  if (message.resident().empty()) {
    return data || values ? TensorForm::kElements : TensorForm::kTypeOnly;
  }
  if (data || values || !message.dtype().empty() || !message.shape().empty()) {
    return Invalid(name, "with `resident`, leave `dtype`, `shape`, `data` and `values` unset");
  }
  return TensorForm::kResident;
}

absl::StatusOr<TensorType> DecodeType(absl::string_view name, const v1::Tensor& message) {
  return TypeOf(name, message);
}

absl::StatusOr<TensorType> DecodeType(const v1::TensorInfo& message) {
  return TypeOf(message.name(), message);
}

absl::StatusOr<Tensor> DecodeTensor(absl::string_view name, const v1::Tensor& message) {
  HP_ASSIGN_OR_RETURN(TensorType type, WholeTypeOf(name, message));
  if (!message.values().empty()) return RoundValues(name, std::move(type), message.values());
  HP_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(std::move(type)));
  CopyElements(tensor.dtype(), message.data(), tensor.mutable_data());
  return tensor;
}

absl::StatusOr<Tensor> TakeTensor(absl::string_view name, v1::Tensor& message) {
  // Copy also if the string has much spare capacity, as when the field was sent twice. The tensor
  // would hold that memory without the budget counting it.
  const size_t size = message.data().size();
  if (std::cmp_less(size, kWorthTakingBytes) || message.data().capacity() > size + size / 64) {
    return DecodeTensor(name, message);
  }
  HP_ASSIGN_OR_RETURN(TensorType type, WholeTypeOf(name, message));
  const auto owner = std::make_shared<std::string>(std::move(*message.mutable_data()));
  auto* const bytes = reinterpret_cast<std::byte*>(owner->data());
  if (type.dtype == DType::kBool) CopyElements(type.dtype, *owner, bytes);
  return Tensor(std::move(type), std::shared_ptr<std::byte>(owner, bytes));
}

void EncodeType(const TensorType& type, v1::Tensor& message) { SetType(type, message); }

void EncodeInfo(absl::string_view name, const TensorType& type, v1::TensorInfo& message) {
  message.set_name(name.data(), name.size());
  SetType(type, message);
}

absl::Status EncodeTensor(absl::string_view name, const Tensor& tensor, Encoding encoding,
                          v1::Tensor& message) {
  message.Clear();
  SetType(tensor.type(), message);
  const int64_t count = tensor.elements();
  if (count == 0) return absl::OkStatus();
  if (encoding == Encoding::kData) {
    message.mutable_data()->append(reinterpret_cast<const char*>(tensor.data()), tensor.bytes());
    return absl::OkStatus();
  }
  const auto inexact = [](int64_t value) {
    return value >= kFirstInexactInteger || value <= -kFirstInexactInteger;
  };
  if (tensor.dtype() == DType::kI64 && std::ranges::any_of(tensor.view<int64_t>(), inexact)) {
    return InexactIntegerError(name);
  }
  message.mutable_values()->Reserve(static_cast<int>(count));
  for (int64_t i = 0; i < count; ++i) message.add_values(tensor.ValueAt(i));
  return absl::OkStatus();
}

absl::Duration DecodeDuration(const google::protobuf::Duration& message) {
  return absl::Seconds(message.seconds()) + absl::Nanoseconds(message.nanos());
}

void EncodeDuration(absl::Duration duration, google::protobuf::Duration& message) {
  // The range of a protobuf Duration: 10,000 years.
  constexpr absl::Duration kLongest = absl::Seconds(315'576'000'000);
  absl::Duration fraction;
  message.set_seconds(
      absl::IDivDuration(std::clamp(duration, -kLongest, kLongest), absl::Seconds(1), &fraction));
  message.set_nanos(static_cast<int32_t>(absl::ToInt64Nanoseconds(fraction)));
}

ChunkSequence::ChunkSequence(std::string name, TensorType type)
    : name_(std::move(name)), type_(std::move(type)) {}

absl::StatusOr<int64_t> ChunkSequence::Accept(const v1::Chunk& chunk) {
  return Accept(chunk.offset(), std::ssize(chunk.data()), chunk.values_size());
}

absl::StatusOr<int64_t> ChunkSequence::Accept(int64_t offset, int64_t bytes, int64_t values) {
  const int64_t element_bytes = SizeOf(type_.dtype);
  if (bytes > 0 && values > 0) {
    return Invalid(name_, "a chunk has both `data` and `values`");
  }
  if (offset != arrived_) {
    return Invalid(name_, "a chunk has the offset ", offset, ", but element ", arrived_,
                   " is next; chunks come in order, and offsets count elements");
  }
  if (bytes % element_bytes != 0) {
    return Invalid(name_, "a chunk has ", bytes, " bytes, which is no multiple of the ",
                   element_bytes, " in one ", DTypeName(type_.dtype));
  }
  const int64_t count = bytes / element_bytes + values;
  if (count > type_.elements() - arrived_) {
    return Invalid(name_, type_.ToString(), " has ", type_.elements(),
                   " elements, but its chunks have ", arrived_ + count);
  }
  arrived_ += count;
  return count;
}

absl::Status ChunkSequence::CheckComplete() const {
  if (arrived_ == type_.elements()) return absl::OkStatus();
  return Invalid(name_, type_.ToString(), " has ", type_.elements(),
                 " elements, but the stream ended after ", arrived_);
}

ChunkAssembler::ChunkAssembler(std::string name, Tensor target)
    : sequence_(std::move(name), target.type()), target_(std::move(target)) {}

absl::Status ChunkAssembler::Add(const v1::Chunk& chunk) {
  const DType dtype = target_.dtype();
  Tensor rounded;
  if (!chunk.values().empty()) {
    HP_ASSIGN_OR_RETURN(
        rounded, RoundValues(sequence_.name(), {dtype, {chunk.values_size()}}, chunk.values()));
  }
  HP_ASSIGN_OR_RETURN(const int64_t count, sequence_.Accept(chunk));
  if (count == 0) return absl::OkStatus();
  std::byte* const place = target_.mutable_data() + chunk.offset() * SizeOf(dtype);
  if (chunk.values().empty()) {
    CopyElements(dtype, chunk.data(), place);
  } else {
    std::memcpy(place, rounded.data(), rounded.bytes());
  }
  return absl::OkStatus();
}

absl::Status ChunkAssembler::Add(int64_t offset, int64_t bytes,
                                 absl::FunctionRef<void(std::byte*)> fill) {
  HP_ASSIGN_OR_RETURN(const int64_t count, sequence_.Accept(offset, bytes));
  if (count == 0) return absl::OkStatus();
  std::byte* const place = target_.mutable_data() + offset * SizeOf(target_.dtype());
  fill(place);
  if (target_.dtype() == DType::kBool) {
    std::transform(place, place + count, place,
                   [](std::byte byte) { return static_cast<std::byte>(byte != std::byte{0}); });
  }
  return absl::OkStatus();
}

absl::Status UnexpectedChunkError(const v1::Chunk& chunk) {
  return Invalid(chunk.name(), "a chunk has this name, but no tensor of that name awaits chunks");
}

}  // namespace halfpipe
