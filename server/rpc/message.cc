#include "server/rpc/message.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"

namespace halfpipe {
namespace {

using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

// A smaller tensor is copied faster than the transport can keep track of it.
constexpr int64_t kWorthSharingBytes = 8192;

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

int64_t Incoming::ParsedBytes() const {
  // A field of a few bytes can become a map entry with a message in it.
  constexpr int64_t kBytesPerField = 256;
  Reader reader(*this);
  CodedInputStream input(&reader);
  int64_t fields = 0;
  while (const uint32_t tag = input.ReadTag()) {
    if (!google::protobuf::internal::WireFormatLite::SkipField(&input, tag)) break;
    ++fields;
  }
  return size_ + fields * kBytesPerField;
}

absl::Status Incoming::ParseInto(google::protobuf::MessageLite& message) {
  Reader reader(*this);
  const bool parsed = message.ParseFromZeroCopyStream(&reader);
  *this = Incoming({}, nullptr);
  if (parsed) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the message is not a valid ", message.GetTypeName(), ", or has text that is not UTF-8"));
}

void Incoming::CopyLastBytes(int64_t bytes, std::byte* to) const {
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
}

void Outgoing::AddHeading(int number, int64_t length) {
  std::array<uint8_t, 16> heading{};
  uint8_t* end = CodedOutputStream::WriteTagToArray(BytesTag(number), heading.data());
  end = CodedOutputStream::WriteVarint64ToArray(length, end);
  AddBytes(
      {reinterpret_cast<const char*>(heading.data()), static_cast<size_t>(end - heading.data())});
}

void Outgoing::AddBytes(absl::string_view bytes) {
  // Growing a large part would copy it.
  const auto* last = parts_.empty() ? nullptr : std::get_if<std::string>(&parts_.back());
  if (last == nullptr || std::ssize(*last) >= kWorthSharingBytes) parts_.emplace_back();
  std::get<std::string>(parts_.back()).append(bytes.data(), bytes.size());
  size_ += std::ssize(bytes);
}

}  // namespace halfpipe
