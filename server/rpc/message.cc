#include "server/rpc/message.h"

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"

namespace halfpipe {
namespace {

using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

using google::protobuf::FieldDescriptor;
using google::protobuf::internal::WireFormatLite;

bool IsPackedVarints(const FieldDescriptor* field) {
  return field != nullptr && field->is_packable() &&
         WireFormatLite::WireTypeForFieldType(static_cast<WireFormatLite::FieldType>(
             field->type())) == WireFormatLite::WIRETYPE_VARINT;
}

// Estimates the memory that the rest of a message or group takes once parsed, which can be a
// hundred times its size on the wire. `type` is null for a group. Stops where the parser would
// fail.
int64_t ParsedBytes(CodedInputStream& input, const google::protobuf::Descriptor* type, int depth) {
  constexpr int kMostDepth = 101;
  constexpr int64_t kMessageBytes = 256;
  constexpr int64_t kFieldBytes = 64;
  constexpr int64_t kNumberBytes = 16;  // in an array that grows by doubling
  int64_t bytes = kMessageBytes;
  while (const uint32_t tag = depth < kMostDepth ? input.ReadTag() : 0) {
    const WireFormatLite::WireType wire_type = WireFormatLite::GetTagWireType(tag);
    if (wire_type == WireFormatLite::WIRETYPE_START_GROUP) {
      bytes += ParsedBytes(input, nullptr, depth + 1);
      continue;
    }
    if (wire_type != WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
      if (!WireFormatLite::SkipField(&input, tag)) break;  // as at a group's end
      bytes += 2 * kNumberBytes;
      continue;
    }
    int length = 0;
    if (!input.ReadVarintSizeAsInt(&length) || length > input.BytesUntilLimit()) break;
    const FieldDescriptor* field =
        type ? type->FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag)) : nullptr;
    const CodedInputStream::Limit outer = input.PushLimit(length);
    if (field != nullptr && field->message_type() != nullptr) {
      bytes += ParsedBytes(input, field->message_type(), depth + 1);
    } else {
      bytes += kFieldBytes + length * (IsPackedVarints(field) ? kNumberBytes : 1);
    }
    const bool is_whole = input.Skip(input.BytesUntilLimit());
    input.PopLimit(outer);
    if (!is_whole) break;
  }
  return bytes;
}

}  // namespace

bool Incoming::Reader::Next(const void** data, int* size) {
  while (unread_.empty()) {
    if (next_part_ == parts_.size()) return false;
    unread_ = parts_[next_part_++];
  }
  *data = unread_.data();
  *size = static_cast<int>(unread_.size());
  position_ += *size;
  unread_ = {};
  return true;
}

void Incoming::Reader::BackUp(int count) {
  if (count == 0) return;
  const absl::string_view part = parts_[next_part_ - 1];
  unread_ = part.substr(part.size() - count);
  position_ -= count;
}

bool Incoming::Reader::Skip(int count) {
  const void* data = nullptr;
  for (int size = 0; count > 0; count -= size) {
    if (!Next(&data, &size)) return false;
  }
  BackUp(-count);
  return true;
}

Incoming::Incoming(std::vector<absl::string_view> parts, std::shared_ptr<const void> owner)
    : parts_(std::move(parts)), owners_{std::move(owner)} {
  for (const absl::string_view part : parts_) size_ += std::ssize(part);
}

void Incoming::ChargeParsingTo(MemoryBudget& budget, int64_t free_bytes, int64_t overdraft) {
  budget_ = &budget;
  free_bytes_ = free_bytes;
  overdraft_ = overdraft;
}

absl::Status Incoming::ParseInto(google::protobuf::Message& message) {
  Reservation charge;
  if (budget_ != nullptr) {
    Reader reader(*this);
    CodedInputStream input(&reader);
    input.PushLimit(static_cast<int>(size_));
    const int64_t bytes = ParsedBytes(input, message.GetDescriptor(), 0) - free_bytes_;
    if (bytes > 0) {
      HP_ASSIGN_OR_RETURN(charge, budget_->Reserve(bytes, "parsing the message", overdraft_));
    }
  }
  Reader reader(*this);
  const bool parsed = message.ParseFromZeroCopyStream(&reader);
  // Release the share of the tensors' elements, which the call reserves again when it takes them
  // over. The parser's overhead stays reserved until this object is destroyed.
  charge.Split(size_);
  *this =
      Incoming({}, charge.bytes() > 0 ? std::make_shared<Reservation>(std::move(charge)) : nullptr);
  if (parsed) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the message is not a valid ", message.GetTypeName(), ", or has text that is not UTF-8"));
}

void Incoming::CopyLastBytes(int64_t bytes, std::byte* to) const {
  HP_DCHECK(bytes >= 0 && bytes <= size_);
  int64_t to_skip = size_ - bytes;
  for (absl::string_view part : parts_) {
    const int64_t skipped = std::min<int64_t>(to_skip, std::ssize(part));
    to_skip -= skipped;
    part.remove_prefix(skipped);
    if (part.empty()) continue;
    std::memcpy(to, part.data(), part.size());
    to += part.size();
  }
}

Outgoing::Outgoing(const google::protobuf::MessageLite& fields) {
  std::string bytes = fields.SerializeAsString();
  size_ = std::ssize(bytes);
  parts_.emplace_back(std::move(bytes));
}

void Outgoing::AddField(int number, absl::string_view text) {
  AddHeading(number, std::ssize(text));
  AddBytes(text);
}

void Outgoing::AddField(int number, Tensor bytes) {
  AddHeading(number, bytes.bytes());
  if (bytes.bytes() < kWorthSharingBytes) {
    return AddBytes(
        {reinterpret_cast<const char*>(bytes.data()), static_cast<size_t>(bytes.bytes())});
  }
  size_ += bytes.bytes();
  parts_.emplace_back(std::move(bytes));
}

void Outgoing::AddField(int number, Outgoing message) {
  AddHeading(number, message.size_);
  const int64_t size = size_ + message.size_;
  for (Part& part : message.parts_) {
    const auto* bytes = std::get_if<std::string>(&part);
    if (bytes != nullptr && std::ssize(*bytes) < kWorthSharingBytes) {
      AddBytes(*bytes);
    } else {
      parts_.push_back(std::move(part));
    }
  }
  size_ = size;
  if (message.charge_) charge_ = std::move(message.charge_);
}

int64_t Outgoing::own_bytes() const {
  int64_t bytes = 0;
  for (const Part& part : parts_) {
    if (const auto* text = std::get_if<std::string>(&part)) bytes += std::ssize(*text);
  }
  return bytes;
}

void Outgoing::AddHeading(int number, int64_t length) {
  std::array<uint8_t, 16> heading{};
  uint8_t* end = CodedOutputStream::WriteTagToArray(BytesTag(number), heading.data());
  end = CodedOutputStream::WriteVarint64ToArray(length, end);
  AddBytes(
      {reinterpret_cast<const char*>(heading.data()), static_cast<size_t>(end - heading.data())});
}

void Outgoing::AddBytes(absl::string_view bytes) {
  // Start a new part after a large one, because appending could reallocate and copy it.
  const auto* last = parts_.empty() ? nullptr : std::get_if<std::string>(&parts_.back());
  if (last == nullptr || std::ssize(*last) >= kWorthSharingBytes) parts_.emplace_back();
  std::get<std::string>(parts_.back()).append(bytes.data(), bytes.size());
  size_ += std::ssize(bytes);
}

}  // namespace halfpipe
