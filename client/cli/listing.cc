#include "client/cli/listing.h"

#include <algorithm>
#include <cstdint>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "client/cli/print.h"

namespace halfpipe::cli {
namespace {

// A longer label overflows its column, so that one long name does not widen every line.
constexpr int kWidestLabel = 96;

std::string LabelOf(const TensorInfo& tensor) {
  return absl::StrCat(tensor.name, ": ", tensor.type.ToString());
}

// In characters, which UTF-8's continuation bytes are not.
int WidthOf(const std::string& text) {
  return static_cast<int>(
      std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; }));
}

}  // namespace

std::string FormatListing(std::span<const TensorInfo> tensors) {
  int label_width = 0;
  int size_width = 0;
  for (const TensorInfo& tensor : tensors) {
    const int width = WidthOf(LabelOf(tensor));
    if (width <= kWidestLabel) label_width = std::max(label_width, width);
    size_width = std::max(size_width, WidthOf(FormatBytes(tensor.type.bytes())));
  }
  std::string text;
  for (const TensorInfo& tensor : tensors) {
    const std::string label = LabelOf(tensor);
    const int padding = std::max(label_width - WidthOf(label), 0);
    absl::StrAppendFormat(&text, "%s  %*s", label, padding + size_width,
                          FormatBytes(tensor.type.bytes()));
    if (tensor.ttl) {
      // Rounded up, so that a tensor that is still there never shows 0.
      const absl::Duration left = absl::Ceil(*tensor.ttl, absl::Seconds(1));
      absl::StrAppend(&text, "  expires in ", absl::FormatDuration(left));
    }
    text += '\n';
  }
  return text;
}

std::string FormatTotal(std::span<const TensorInfo> tensors) {
  int64_t bytes = 0;
  for (const TensorInfo& tensor : tensors) bytes += tensor.type.bytes();
  return absl::StrCat("total: ", tensors.size(), tensors.size() == 1 ? " tensor, " : " tensors, ",
                      FormatBytes(bytes));
}

}  // namespace halfpipe::cli
