#include "kernels/tensor/file/npy.h"

#include <charconv>
#include <cstring>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "kernels/base/status_macros.h"

namespace halfpipe {
namespace {

constexpr int64_t kVersionEnd = kNpyMagic.size() + 2;
constexpr int64_t kMaxHeaderBytes = 1 << 20;

// Reads the Python literal {'descr': '<f2', 'fortran_order': False, 'shape': (2, 3), }.
class DictionaryParser {
 public:
  explicit DictionaryParser(absl::string_view text) : rest_(text) {}

  absl::StatusOr<StoredTensor> Parse() {
    const absl::Status parsed = ParseList("{", "}", [&] { return ParseEntry(); });
    if (structured_) return StoredTensor{.type_name = "structured"};
    HP_RETURN_IF_ERROR(parsed);
    if (!absl::StripAsciiWhitespace(rest_).empty()) return Expected("nothing more");
    if (!descr_ || !fortran_order_ || !shape_) {
      return absl::InvalidArgumentError("the header lacks 'descr', 'fortran_order' or 'shape'");
    }
    return StoredTensor{
        .type_name = std::string(*descr_), .shape = *shape_, .column_major = *fortran_order_};
  }

 private:
  bool Accept(absl::string_view token) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, token);
  }

  absl::Status Expected(absl::string_view what) const {
    return absl::InvalidArgumentError(absl::StrCat("the header is malformed: expected ", what,
                                                   " at ", QuoteFileText(rest_.substr(0, 24))));
  }

  template <typename ParseItem>
  absl::Status ParseList(absl::string_view open, absl::string_view close, ParseItem parse_item) {
    if (!Accept(open)) return Expected(QuoteFileText(open));
    while (!Accept(close)) {
      HP_RETURN_IF_ERROR(parse_item());
      if (Accept(close)) break;
      if (!Accept(",")) return Expected("','");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<absl::string_view> ParseString() {
    for (const absl::string_view quote : {"'", "\""}) {
      if (!Accept(quote)) continue;
      const size_t length = rest_.find(quote);
      if (length == absl::string_view::npos) return Expected("a closing quote");
      const absl::string_view text = rest_.substr(0, length);
      rest_.remove_prefix(length + 1);
      return text;
    }
    return Expected("a string");
  }

  absl::Status ParseSize(Shape& shape) {
    int64_t size = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), size);
    if (error != std::errc()) return Expected("a size");
    rest_.remove_prefix(end - rest_.data());
    Accept("L");  // Python 2 marked long integers so.
    shape.push_back(size);
    return absl::OkStatus();
  }

  absl::Status ParseEntry() {
    HP_ASSIGN_OR_RETURN(const absl::string_view key, ParseString());
    if (!Accept(":")) return Expected("':'");
    if (key == "shape") {
      Shape& shape = shape_.emplace();
      return ParseList("(", ")", [&] { return ParseSize(shape); });
    }
    if (key == "fortran_order") {
      fortran_order_ = Accept("True");
      return *fortran_order_ || Accept("False") ? absl::OkStatus() : Expected("True or False");
    }
    if (key != "descr") {
      return absl::InvalidArgumentError(
          absl::StrCat("the header has the unknown key ", QuoteFileText(key)));
    }
    // A list here means a structured dtype. Those are never loaded, so Parse() ignores later
    // errors.
    structured_ = Accept("[");
    HP_ASSIGN_OR_RETURN(descr_, ParseString());
    return absl::OkStatus();
  }

  absl::string_view rest_;
  std::optional<absl::string_view> descr_;
  std::optional<bool> fortran_order_;
  std::optional<Shape> shape_;
  bool structured_ = false;
};

void ResolveType(StoredTensor& stored) {
  absl::string_view name = stored.type_name;
  stored.big_endian = absl::StartsWith(name, ">");
  if (name.find_first_of("<>|=") == 0) name.remove_prefix(1);
  stored.type = FindNpyType(name);
}

}  // namespace

absl::StatusOr<StoredTensor> ReadNpyHeader(const ByteSource& source) {
  HP_ASSIGN_OR_RETURN(const std::string start, source.ReadText(0, kVersionEnd + 4));
  if (!absl::StartsWith(start, kNpyMagic)) {
    return absl::InvalidArgumentError(
        absl::StrCat("not a .npy file: it starts with ", QuoteFileText(start)));
  }
  if (std::ssize(start) < kVersionEnd + 4) return TruncatedError(kVersionEnd + 4, source.size());
  const int major = static_cast<uint8_t>(start[kNpyMagic.size()]);
  if (major < 1 || major > 3) {
    return absl::InvalidArgumentError(
        absl::StrCat(".npy version ", major, " is not supported; versions 1 to 3 are"));
  }
  const int length_bytes = major == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, start.data() + kVersionEnd, length_bytes);
  if (length > kMaxHeaderBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("the header claims ", length, " bytes, above the limit of ", kMaxHeaderBytes));
  }
  const int64_t header_end = kVersionEnd + length_bytes + length;
  if (header_end > source.size()) return TruncatedError(header_end, source.size());

  HP_ASSIGN_OR_RETURN(const std::string text, source.ReadText(kVersionEnd + length_bytes, length));
  HP_ASSIGN_OR_RETURN(StoredTensor stored, DictionaryParser(text).Parse());
  ResolveType(stored);
  if (stored.type == nullptr) return stored;
  HP_RETURN_IF_ERROR(CheckShape(stored.shape));
  stored.begin = header_end;
  stored.end = header_end + ElementCount(stored.shape) * stored.type->bytes;
  if (stored.end > source.size()) return TruncatedError(stored.end, source.size());
  return stored;
}

std::string MakeNpyHeader(const TensorType& type) {
  constexpr size_t kAlignment = 64;
  const StoredType& stored = StoredTypeOf(type.dtype);
  std::string text =
      absl::StrCat("{'descr': '", stored.bytes == 1 ? "|" : "<", stored.npy_name,
                   "', 'fortran_order': False, 'shape': (", absl::StrJoin(type.shape, ", "),
                   type.shape.size() == 1 ? "," : "", "), }");
  const size_t unpadded = kVersionEnd + 2 + text.size() + 1;
  text.append((kAlignment - unpadded % kAlignment) % kAlignment, ' ');
  text += '\n';
  const std::string version_and_length = {1, 0, static_cast<char>(text.size() & 0xff),
                                          static_cast<char>(text.size() >> 8)};
  return absl::StrCat(kNpyMagic, version_and_length, text);
}

}  // namespace halfpipe
