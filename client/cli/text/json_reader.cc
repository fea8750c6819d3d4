#include "client/cli/text/json_reader.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/text/number.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/file/stored_tensor.h"

namespace halfpipe::cli {
namespace {

using Json = nlohmann::json;

// Builds one tensor from the brackets and values of nested arrays. The first array at each depth
// gives that axis its size, and the first value gives the rank.
class ArrayBuilder {
 public:
  explicit ArrayBuilder(TextTypes types) : elements_(types) {}

  // Whether every bracket so far has been closed.
  bool complete() const { return index_.empty(); }

  absl::Status Open() {
    if (index_.size() == rank_) return Error("an array stands where the others have a number");
    if (index_.size() == kMaxRank) {
      return absl::InvalidArgumentError(absl::StrCat(
          "arrays are nested too deep; a tensor has at most ", kMaxRank, " dimensions"));
    }
    HP_RETURN_IF_ERROR(CheckRoom());
    index_.push_back(0);
    if (shape_.size() < index_.size()) shape_.push_back(kUnknown);
    return absl::OkStatus();
  }

  absl::Status Close() {
    if (!rank_) rank_ = index_.size();
    int64_t& size = shape_[index_.size() - 1];
    if (size == kUnknown) size = index_.back();
    if (index_.back() < size) return Ragged("ends early", size);
    index_.pop_back();
    if (!index_.empty()) ++index_.back();
    return absl::OkStatus();
  }

  absl::Status Add(absl::string_view text) {
    if (!rank_) rank_ = index_.size();
    if (index_.size() != rank_) return Error("a number stands where the others have an array");
    HP_RETURN_IF_ERROR(CheckRoom());
    if (!elements_.Add(text)) return Error(elements_.WhyRefused(text));
    if (elements_.beyond_i64() && beyond_i64_.ok())
      beyond_i64_ = Error(Elements::WhyBeyondI64(text));
    if (!index_.empty()) ++index_.back();
    return absl::OkStatus();
  }

  absl::StatusOr<FileTensor> Finish() && {
    if (elements_.beyond_i64()) return beyond_i64_;
    return std::move(elements_).Finish(shape_);
  }

  // Names the place of the next item.
  absl::Status Error(absl::string_view cause) const {
    std::string place;
    if (index_.size() > 2) {
      place = absl::StrCat("at [", absl::StrJoin(index_, "]["), "]");
    } else if (!index_.empty()) {
      place = absl::StrCat("row ", index_[0] + 1);
      if (index_.size() == 2) absl::StrAppend(&place, ", column ", index_[1] + 1);
    }
    return InContext(place, absl::InvalidArgumentError(cause));
  }

 private:
  static constexpr int64_t kUnknown = -1;

  absl::Status CheckRoom() const {
    if (index_.empty() || index_.back() != shape_[index_.size() - 1]) return absl::OkStatus();
    return Ragged("goes on", index_.back());
  }

  absl::Status Ragged(absl::string_view fault, int64_t size) const {
    return Error(absl::StrCat("the row ", fault, "; the first has a length of ", size));
  }

  Elements elements_;
  Shape shape_;
  // Of the next item, in each array that is open.
  Shape index_;
  std::optional<size_t> rank_;
  absl::Status beyond_i64_;
};

// What people have in files that are nearly JSON, from the text at which the parser stopped.
absl::string_view SyntaxHint(absl::string_view before, absl::string_view rest, bool after_root) {
  before = absl::StripTrailingAsciiWhitespace(before);
  if (absl::StartsWith(rest, "`")) return "; delete the Markdown code fence";
  if (absl::StartsWith(rest, "/") || absl::StartsWith(rest, "#")) return "; JSON has no comments";
  if (after_root) return "; to join several values into one array, use jq -s";
  if (absl::EndsWith(before, ",") && (absl::StartsWith(rest, "]") || absl::StartsWith(rest, "}"))) {
    return "; JSON allows no comma after the last item";
  }
  if (absl::StartsWith(rest, ".") || absl::StartsWith(rest, "+")) {
    return "; write numbers as in 0.5";
  }
  if (absl::StartsWith(rest, "True") || absl::StartsWith(rest, "False")) {
    return "; write true and false in lower case";
  }
  for (const absl::string_view word : {"nan", "an", "inf"}) {
    if (absl::StartsWithIgnoreCase(rest, word)) {
      return R"(; write "NaN", "Infinity" and "-Infinity" in double quotes)";
    }
  }
  return "";
}

// Takes the parser's events, and hands those of each tensor to an ArrayBuilder.
class TensorCollector final : public Json::json_sax_t {
 public:
  TensorCollector(absl::string_view text, TextTypes types, const std::optional<std::string>& only)
      : text_(text), types_(types), only_(only), array_(types) {}

  absl::StatusOr<TensorFile> Read() && {
    Json::sax_parse(text_.begin(), text_.end(), this);
    HP_RETURN_IF_ERROR(status_);
    if (only_ && (!is_object_ || tensors_.empty())) {
      return absl::NotFoundError("it holds no tensor named " + QuoteCell(*only_));
    }
    if (tensors_.empty()) return absl::InvalidArgumentError("the object is empty");
    TensorFile file{.is_checkpoint = is_object_};
    for (auto& [name, tensor] : tensors_) file.tensors.push_back(std::move(tensor));
    return file;
  }

  bool null() override { return Refuse("null is a missing value; write a number, or \"NaN\""); }
  bool binary(binary_t& /*value*/) override { return Refuse("binary data is not a number"); }
  bool boolean(bool value) override { return Add(value ? "true" : "false"); }
  bool number_unsigned(uint64_t value) override { return Add(absl::AlphaNum(value).Piece()); }
  // The parser calls this only for text with a minus sign.
  bool number_integer(int64_t value) override {
    return value == 0 ? Add("-0") : Add(absl::AlphaNum(value).Piece());
  }
  bool number_float(double /*value*/, const std::string& text) override { return Add(text); }
  bool string(std::string& text) override {
    const std::optional<double> value = ParseFloat(text);
    if (value && !std::isfinite(*value)) return Add(text);
    return Refuse(value ? QuoteCell(text) + " is a string; write the number without quotes"
                        : "the string " + WhyNotANumber(text));
  }

  bool start_array(size_t /*size*/) override { return skipping_ ? Descend() : Take(array_.Open()); }
  bool end_array() override { return skipping_ ? Ascend() : TakeItem(array_.Close()); }
  bool start_object(size_t /*size*/) override {
    if (skipping_) return Descend();
    if (is_object_ || !array_.complete()) {
      return Refuse("an object stands where a number should; pick out the numbers with jq");
    }
    is_object_ = true;
    return true;
  }
  bool end_object() override {
    if (skipped_depth_ > 0) return Ascend();
    ended_ = true;
    return true;
  }
  bool key(std::string& text) override {
    if (skipped_depth_ > 0) return true;
    name_ = text;
    skipping_ = only_ && only_ != name_;
    return !tensors_.contains(name_) || Refuse("it is listed twice");
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const Json::exception& error) override {
    // The library's message is "[ID] CAUSE; last read: TEXT", and TEXT may be of any length.
    absl::string_view cause = error.what();
    cause.remove_prefix(cause.find(' ') + 1);
    cause = cause.substr(0, std::min<size_t>(cause.find("; last read"), 200));
    const size_t at = std::clamp<size_t>(position, 1, text_.size() + 1) - 1;
    status_ = absl::InvalidArgumentError(absl::StrCat(
        "invalid JSON: ", cause, SyntaxHint(text_.substr(0, at), text_.substr(at), ended_)));
    return false;
  }

 private:
  static constexpr int kMostSkippedDepth = 64;

  bool Take(const absl::Status& status) {
    if (!status.ok()) status_ = is_object_ ? TensorError(name_, status.message()) : status;
    return status.ok();
  }
  bool Refuse(absl::string_view cause) { return skipping_ || Take(array_.Error(cause)); }
  bool Add(absl::string_view text) { return skipping_ || TakeItem(array_.Add(text)); }

  // After an item has ended, which may be the whole tensor.
  bool TakeItem(const absl::Status& status) {
    if (!status.ok() || !array_.complete()) return Take(status);
    absl::StatusOr<FileTensor> tensor = std::exchange(array_, ArrayBuilder(types_)).Finish();
    if (!tensor.ok()) return Take(tensor.status());
    tensor->name = name_;
    tensors_.emplace(name_, *std::move(tensor));
    ended_ = !is_object_;
    return true;
  }

  bool Descend() {
    return ++skipped_depth_ <= kMostSkippedDepth || Take(array_.Error("it is nested too deep"));
  }
  bool Ascend() {
    --skipped_depth_;
    return true;
  }

  const absl::string_view text_;
  const TextTypes types_;
  const std::optional<std::string>& only_;
  ArrayBuilder array_;
  std::map<std::string, FileTensor> tensors_;
  absl::Status status_;
  bool is_object_ = false;
  bool ended_ = false;
  // The object's present member, whether it is unwanted, and how deep in it the parser is if so.
  std::string name_;
  bool skipping_ = false;
  int skipped_depth_ = 0;
};

}  // namespace

absl::StatusOr<TensorFile> ReadJson(absl::string_view text, TextTypes types,
                                    const std::optional<std::string>& only) {
  if (absl::StripAsciiWhitespace(text).empty()) {
    return absl::InvalidArgumentError("the file is empty");
  }
  // The parser would take it for the end of the text.
  if (const size_t at = text.find('\0'); at != absl::string_view::npos) {
    return absl::InvalidArgumentError(absl::StrCat("invalid JSON: byte ", at + 1, " is a NUL"));
  }
  return TensorCollector(text, types, only).Read();
}

}  // namespace halfpipe::cli
