// Serialized messages that stay in the transport's buffers, so that a large tensor is copied once
// on its way in and never on its way out.
#pragma once

#include <google/protobuf/io/zero_copy_stream.h>
#include <google/protobuf/message.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "halfpipe/tensor.h"
#include "server/memory/memory_budget.h"

namespace halfpipe {

// A received message that has not been parsed.
class Incoming {
 public:
  // Reads a message from its start. The message outlives it.
  class Reader final : public google::protobuf::io::ZeroCopyInputStream {
   public:
    explicit Reader(const Incoming& message) : parts_(message.parts_) {}

    bool Next(const void** data, int* size) override;
    void BackUp(int count) override;
    bool Skip(int count) override;
    int64_t ByteCount() const override { return position_; }

   private:
    const std::vector<absl::string_view>& parts_;
    size_t next_part_ = 0;
    absl::string_view unread_;
    int64_t position_ = 0;
  };

  // `owner` keeps `parts` alive.
  Incoming(std::vector<absl::string_view> parts, std::shared_ptr<const void> owner);

  int64_t size() const { return size_; }
  // Keeps `companion`, such as a memory reservation, alive for as long as the buffers.
  void Attach(std::shared_ptr<const void> companion) { owners_.push_back(std::move(companion)); }

  // Makes ParseInto() first reserve the estimated size of the parsed message, less `free_bytes`.
  // `overdraft` is as in MemoryBudget::Reserve().
  void ChargeParsingTo(MemoryBudget& budget, int64_t free_bytes, int64_t overdraft = 0);

  // Frees the buffers, so the message cannot be read again.
  absl::Status ParseInto(google::protobuf::Message& message);
  void CopyLastBytes(int64_t bytes, std::byte* to) const;

 private:
  std::vector<absl::string_view> parts_;
  std::vector<std::shared_ptr<const void>> owners_;
  int64_t size_ = 0;
  MemoryBudget* budget_ = nullptr;
  int64_t free_bytes_ = 0;
  int64_t overdraft_ = 0;
};

// A message to send, as a list of parts. Concatenated protobuf fields are a valid message, so
// serialized fields can alternate with tensors' own memory, which is then not copied.
class Outgoing {
 public:
  using Part = std::variant<std::string, Tensor>;

  // Below this size, copying a tensor costs less than giving it a gRPC slice of its own.
  static constexpr int64_t kWorthSharingBytes = 8192;

  static int64_t SharedBytes(const TensorType& type) {
    return type.bytes() < kWorthSharingBytes ? 0 : type.bytes();
  }

  Outgoing() = default;
  explicit Outgoing(const google::protobuf::MessageLite& fields);

  void AddFields(const google::protobuf::MessageLite& fields) {
    AddBytes(fields.SerializeAsString());
  }
  void AddField(int number, absl::string_view text);
  void AddField(int number, Tensor bytes);
  void AddField(int number, Outgoing message);

  int64_t size() const { return size_; }
  std::vector<Part>& parts() { return parts_; }
  // The size of the parts that are not tensors. A tensor carries its own memory reservation.
  int64_t own_bytes() const;
  // The memory reservation for own_bytes(). If there is none, sending makes one, and may fail.
  std::shared_ptr<const Reservation>& charge() { return charge_; }

 private:
  void AddHeading(int number, int64_t length);
  void AddBytes(absl::string_view bytes);

  std::vector<Part> parts_;
  std::shared_ptr<const Reservation> charge_;
  int64_t size_ = 0;
};

// The key of a field on the wire.
constexpr uint32_t VarintTag(int number) { return number << 3; }
constexpr uint32_t BytesTag(int number) { return number << 3 | 2; }

}  // namespace halfpipe
