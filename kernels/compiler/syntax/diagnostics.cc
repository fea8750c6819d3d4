#include "kernels/compiler/syntax/diagnostics.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/cord.h"
#include "absl/strings/strip.h"
#include "kernels/base/utf8.h"
#include "kernels/compiler/syntax/fixed_limits.h"

namespace halfpipe::language {
namespace {

constexpr size_t kBytesAroundCaret = 80;
constexpr size_t kContextsAtEachEnd = 4;

// Whole characters up to the size limit, with '?' for stray bytes and control characters.
std::string Printable(absl::string_view text) {
  std::string result;
  while (!text.empty()) {
    const size_t length = Utf8CharacterLength(text);
    if (result.size() + std::max<size_t>(length, 1) > kMaxMessageBytes) break;
    if (length == 0 || (text[0] != '\n' && absl::ascii_iscntrl(text[0]))) {
      result += '?';
    } else {
      result.append(text.data(), length);
    }
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return result;
}

// Counts insertions, deletions, replacements and swaps of neighbours.
size_t EditDistance(absl::string_view a, absl::string_view b) {
  std::vector<size_t> two_above(b.size() + 1);
  std::vector<size_t> above(b.size() + 1);
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (size_t i = 1; i <= a.size(); ++i) {
    two_above.swap(above);
    above.swap(row);
    row[0] = i;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replaced = above[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1);
      row[j] = std::min({replaced, above[j] + 1, row[j - 1] + 1});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], two_above[j - 2] + 1);
      }
    }
  }
  return row.back();
}

}  // namespace

std::string Quote(absl::string_view text, size_t max_bytes) {
  if (text.size() <= max_bytes) return absl::StrCat("'", text, "'");
  const size_t half = max_bytes / 2;
  return absl::StrCat("'", text.substr(0, half), "...", text.substr(text.size() - half), "'");
}

std::string Count(size_t count, absl::string_view one, absl::string_view many) {
  return absl::StrCat(count, " ", count == 1 ? one : many);
}

Source::Source(absl::string_view text) : text_(absl::StripPrefix(text, "\xEF\xBB\xBF")) {}

absl::Status Source::Locate(const absl::Status& error, Position position,
                            std::span<const Context> contexts) const {
  const std::string place = LineAndColumn(position);
  std::string message = absl::StrCat(place, ": ", error.message(), "\n", Excerpt(position));
  for (size_t i = 0; i < contexts.size(); ++i) {
    if (i < kContextsAtEachEnd || i + kContextsAtEachEnd >= contexts.size()) {
      absl::StrAppend(&message, "\n", contexts[i].what, " at ",
                      LineAndColumn(contexts[i].position));
    } else if (i == kContextsAtEachEnd) {
      absl::StrAppend(&message, "\n... and ", contexts.size() - 2 * kContextsAtEachEnd, " more");
    }
  }
  absl::Status located(error.code(), Printable(message));
  error.ForEachPayload(
      [&](absl::string_view key, const absl::Cord& value) { located.SetPayload(key, value); });
  located.SetPayload(kPositionPayload, absl::Cord(place));
  return located;
}

size_t Source::LineStart(Position position) const {
  const size_t line_break = text_.substr(0, position).find_last_of("\r\n");
  return line_break == absl::string_view::npos ? 0 : line_break + 1;
}

int Source::LineBreaks(Position begin, Position end) const {
  int count = 0;
  for (Position i = begin; i < end; ++i) {
    if (text_[i] == '\n' || (text_[i] == '\r' && text_.substr(i, 2) != "\r\n")) ++count;
  }
  return count;
}

// Only ASCII can precede an error on its line, so bytes count columns.
std::string Source::LineAndColumn(Position position) const {
  return absl::StrCat(LineBreaks(0, position) + 1, ":", position - LineStart(position) + 1);
}

std::string Source::Excerpt(Position position) const {
  const auto caret = static_cast<size_t>(position);
  const size_t start = LineStart(position);
  const size_t end = std::min(text_.find_first_of("\r\n", caret), text_.size());
  const size_t first = caret - std::min(caret - start, kBytesAroundCaret);
  size_t last = caret;
  while (last < std::min(end, caret + kBytesAroundCaret)) {
    last += std::max<size_t>(Utf8CharacterLength(text_.substr(last)), 1);
  }
  const absl::string_view margin = first > start ? "  ..." : "  ";
  std::string line = absl::StrCat(margin, text_.substr(first, last - first));
  std::ranges::replace(line, '\t', ' ');
  return absl::StrCat(line, last < end ? "...\n" : "\n",
                      std::string(margin.size() + caret - first, ' '), "^");
}

bool NearestName::Consider(absl::string_view written, absl::string_view candidate) {
  constexpr size_t kWorkToVisit = 100;
  constexpr int64_t kNanosecondsPerUnit = 3;
  const auto spend = [&](size_t work) {
    work_left_ -= static_cast<int64_t>(work);
    return meter_ == nullptr ||
           meter_->Spend(static_cast<int64_t>(work) * kNanosecondsPerUnit).ok();
  };
  if (work_left_ < 0 || !spend(kWorkToVisit + candidate.size())) return false;

  // Weights' names share long beginnings and endings, which cannot change the distance.
  absl::string_view a = written;
  absl::string_view b = candidate;
  const auto shared = static_cast<size_t>(std::ranges::mismatch(a, b).in1 - a.begin());
  a.remove_prefix(shared);
  b.remove_prefix(shared);
  while (!a.empty() && !b.empty() && a.back() == b.back()) {
    a.remove_suffix(1);
    b.remove_suffix(1);
  }
  if (std::max(a.size(), b.size()) - std::min(a.size(), b.size()) >= best_distance_) return true;

  if (!spend(a.size() * b.size())) return false;
  if (const size_t distance = EditDistance(a, b); distance < best_distance_) {
    best_distance_ = distance;
    best_ = std::string(candidate);
  }
  return true;
}

}  // namespace halfpipe::language
