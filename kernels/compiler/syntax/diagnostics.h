// Error messages that point at the source.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/compile_meter.h"

namespace halfpipe::language {

// A byte offset into the program text.
using Position = int32_t;

// An error that has yet to be given its position.
template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// `text` in quotes, without its middle if it is longer than `max_bytes`.
std::string Quote(absl::string_view text, size_t max_bytes = 400);

// As in "1 axis" and "2 axes".
std::string Count(size_t count, absl::string_view one, absl::string_view many);

// A call or a loop that an error lies within.
struct Context {
  std::string what;
  Position position = 0;
};

// The payload in which a located error carries its line:column apart from its message.
inline constexpr absl::string_view kPositionPayload = "halfpipe/position";

// Program text, which must outlive this.
class Source {
 public:
  // Skips a byte order mark.
  explicit Source(absl::string_view text);

  absl::string_view text() const { return text_; }
  // How many lines end between the two positions.
  int LineBreaks(Position begin, Position end) const;

  // Adds to `error` its line:column, the line with a caret, and `contexts`, innermost first. The
  // message is valid UTF-8 of at most kMaxMessageBytes.
  absl::Status Locate(const absl::Status& error, Position position,
                      std::span<const Context> contexts = {}) const;

  template <typename... Parts>
  absl::Status ErrorAt(Position position, const Parts&... parts) const {
    return Locate(Invalid(parts...), position);
  }

 private:
  size_t LineStart(Position position) const;
  std::string LineAndColumn(Position position) const;
  std::string Excerpt(Position position) const;

  absl::string_view text_;
};

// Finds the candidate with the smallest edit distance, for "the nearest is" hints. The first wins a
// tie.
class NearestName {
 public:
  NearestName() = default;
  // Charges the search to a compile.
  explicit NearestName(CompileMeter& meter) : meter_(&meter) {}

  // Returns false when the search should stop: its work budget is spent, or the meter has failed.
  bool Consider(absl::string_view written, absl::string_view candidate);
  // Empty if there was no candidate.
  const std::string& best() const { return best_; }

 private:
  CompileMeter* meter_ = nullptr;
  std::string best_;
  size_t best_distance_ = std::numeric_limits<size_t>::max();
  int64_t work_left_ = 50'000'000;
};

}  // namespace halfpipe::language
