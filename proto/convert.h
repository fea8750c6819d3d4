// Conversion between messages and tensors, for the server and the SDK alike. A function's `name`
// argument names the tensor in errors, where it is escaped and clipped to short ASCII.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "halfpipe/dtype.h"
#include "halfpipe/tensor.h"
#include "halfpipe/v1/compute.pb.h"

namespace halfpipe {

// The most bytes of `data` or `values` in one chunk that the server sends.
inline constexpr int64_t kChunkBytes = int64_t{1} << 20;

// Which field of a message carries the elements.
enum class Encoding : uint8_t { kData, kValues };

// What a Tensor message holds.
enum class TensorForm : uint8_t {
  kResident,  // only `resident`
  kElements,  // `data` or `values`
  kTypeOnly,  // none of the three: it is empty, its chunks follow, or it is only to be explained
};

// Refuses a message with two of `data`, `values` and `resident`, or with `resident` and a type.
absl::StatusOr<TensorForm> FormOf(absl::string_view name, const v1::Tensor& message);

// The result has passed CheckShape().
absl::StatusOr<TensorType> DecodeType(absl::string_view name, const v1::Tensor& message);
absl::StatusOr<TensorType> DecodeType(const v1::TensorInfo& message);

// Copies the elements, which must all be there. Counts are checked before anything is allocated.
// Any bool byte other than 0 becomes 1.
absl::StatusOr<Tensor> DecodeTensor(absl::string_view name, const v1::Tensor& message);
// The same, but moves a large `data` out of `message` instead of copying it. The elements then have
// only malloc's alignment.
absl::StatusOr<Tensor> TakeTensor(absl::string_view name, v1::Tensor& message);

void EncodeType(const TensorType& type, v1::Tensor& message);
void EncodeInfo(absl::string_view name, const TensorType& type, v1::TensorInfo& message);

// Encoding::kValues refuses an i64 that a double might change, as OUT_OF_RANGE; kData never fails.
absl::Status EncodeTensor(absl::string_view name, const Tensor& tensor, Encoding encoding,
                          v1::Tensor& message);

// Both saturate.
absl::Duration DecodeDuration(const google::protobuf::Duration& message);
void EncodeDuration(absl::Duration duration, google::protobuf::Duration& message);

// Checks that one tensor's chunks hold whole elements and come in order, without gaps.
class ChunkSequence {
 public:
  ChunkSequence(std::string name, TensorType type);

  // Counts the chunk's elements as arrived and returns their number. An error changes nothing.
  absl::StatusOr<int64_t> Accept(const v1::Chunk& chunk);
  // The same for a chunk with `bytes` bytes of `data` and `values` numbers.
  absl::StatusOr<int64_t> Accept(int64_t offset, int64_t bytes, int64_t values = 0);
  // An error that gives both counts, unless every element has arrived.
  absl::Status CheckComplete() const;

  const std::string& name() const { return name_; }
  const TensorType& type() const { return type_; }
  int64_t arrived() const { return arrived_; }

 private:
  std::string name_;
  TensorType type_;
  int64_t arrived_ = 0;
};

// Copies one tensor's chunks into place. Other threads may read the elements that have arrived.
class ChunkAssembler {
 public:
  ChunkAssembler(std::string name, Tensor target);

  // The caller has matched `chunk.name()`. An error changes nothing.
  absl::Status Add(const v1::Chunk& chunk);
  // The same for `bytes` bytes of `data` from an unparsed message. `fill` copies them to the
  // address that it is given.
  absl::Status Add(int64_t offset, int64_t bytes, absl::FunctionRef<void(std::byte*)> fill);
  absl::Status CheckComplete() const { return sequence_.CheckComplete(); }

  // In elements.
  int64_t arrived() const { return sequence_.arrived(); }
  const Tensor& tensor() const { return target_; }

 private:
  ChunkSequence sequence_;
  Tensor target_;
};

// The error for a chunk whose name matches no tensor that awaits chunks.
absl::Status UnexpectedChunkError(const v1::Chunk& chunk);

}  // namespace halfpipe
