#include "client/cli/print.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <type_traits>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "halfpipe/half.h"
#include "kernels/base/check.h"

namespace halfpipe::cli {
namespace {

// NumPy's default print options.
constexpr int64_t kMostShownInFull = 1000;
constexpr int64_t kEdgeItems = 3;
constexpr size_t kLineWidth = 75;
constexpr size_t kMostFractionDigits = 8;

using Words = std::vector<std::string>;

// Calls `visitor` with `value` rounded to `dtype`, which is a float type.
template <typename Visitor>
auto VisitFloat(DType dtype, double value, Visitor visitor) {
  switch (dtype) {
    case DType::kF16:
      return visitor(Half(value));
    case DType::kBf16:
      return visitor(BFloat16(value));
    case DType::kF32:
      return visitor(static_cast<float>(value));
    case DType::kI32:
    case DType::kI64:
    case DType::kU8:
    case DType::kI8:
    case DType::kBool:
      break;
  }
  HP_UNREACHABLE();
}

double RoundTo(DType dtype, double value) {
  return VisitFloat(dtype, value, [](auto rounded) { return static_cast<double>(rounded); });
}

// The fewest digits that tell `value` from its neighbours in `dtype`.
std::string Shortest(DType dtype, double value, std::chars_format format) {
  if (format == std::chars_format::fixed && value == std::trunc(value)) {
    return absl::StrFormat("%.0f", value);
  }
  std::array<char, 64> text{};
  char* const first = text.data();
  char* const last = first + text.size();
  char* const end = VisitFloat(dtype, value, [&]<typename T>(T rounded) {
    if constexpr (std::is_same_v<T, float>) {
      return std::to_chars(first, last, rounded, format).ptr;
    } else {
      return std::to_chars(first, last, ShortestDecimal(rounded), format).ptr;
    }
  });
  return {first, end};
}

size_t FractionDigits(const std::string& number) {
  const size_t point = number.find('.');
  if (point == std::string::npos) return 0;
  return std::min(number.find('e'), number.size()) - point - 1;
}

std::string NotFinite(double value) {
  if (std::isnan(value)) return "nan";
  return value < 0 ? "-inf" : "inf";
}

bool NeedsExponent(DType dtype, const std::vector<double>& values) {
  double least = INFINITY;
  double most = 0;
  for (const double value : values) {
    if (value == 0 || !std::isfinite(value)) continue;
    least = std::min(least, std::abs(value));
    most = std::max(most, std::abs(value));
  }
  return most >= (IsHalf(dtype) ? 1e3 : 1e6) || least < RoundTo(dtype, 1e-4) ||
         RoundTo(dtype, most / least) > 1000;
}

// Padded on the right, so that the points line up.
Words PositionalWords(DType dtype, const std::vector<double>& values) {
  Words words;
  size_t digits = 0;
  for (const double value : values) {
    std::string word = NotFinite(value);
    if (std::isfinite(value)) {
      word = Shortest(dtype, value, std::chars_format::fixed);
      if (FractionDigits(word) > kMostFractionDigits) {
        word = absl::StrFormat("%.*f", kMostFractionDigits, value);
        word.erase(word.find_last_not_of('0') + 1);
      }
      if (word.find('.') == std::string::npos) word += '.';
    }
    digits = std::max(digits, FractionDigits(word));
    words.push_back(std::move(word));
  }
  for (size_t i = 0; i < words.size(); ++i) {
    if (std::isfinite(values[i])) words[i].append(digits - FractionDigits(words[i]), ' ');
  }
  return words;
}

Words ScientificWords(DType dtype, const std::vector<double>& values) {
  Words words;
  size_t digits = 0;
  for (const double value : values) {
    words.push_back(std::isfinite(value) ? Shortest(dtype, value, std::chars_format::scientific)
                                         : NotFinite(value));
    digits = std::max(digits, FractionDigits(words.back()));
  }
  for (size_t i = 0; i < words.size(); ++i) {
    if (std::isfinite(values[i]) && (digits == 0 || FractionDigits(words[i]) < digits)) {
      words[i] = absl::StrFormat("%#.*e", digits, values[i]);
    }
  }
  return words;
}

// An element of an integer or bool tensor.
std::string ExactWord(const Tensor& tensor, int64_t index) {
  switch (tensor.dtype()) {
    case DType::kBool:
      return tensor.ValueAt(index) != 0 ? "True" : "False";
    case DType::kI32:
      return absl::StrCat(tensor.view<int32_t>()[index]);
    case DType::kI64:
      return absl::StrCat(tensor.view<int64_t>()[index]);
    case DType::kU8:
      return absl::StrCat(int{tensor.view<uint8_t>()[index]});
    case DType::kI8:
      return absl::StrCat(int{tensor.view<int8_t>()[index]});
    case DType::kF16:
    case DType::kBf16:
    case DType::kF32:
      break;
  }
  HP_UNREACHABLE();
}

std::string ScalarWord(const Tensor& tensor) {
  if (!IsFloat(tensor.dtype())) return ExactWord(tensor, 0);
  const double value = tensor.ValueAt(0);
  if (!std::isfinite(value)) return NotFinite(value);
  if (NeedsExponent(tensor.dtype(), {value}) || (value != 0 && std::abs(value) < 1e-4)) {
    return Shortest(tensor.dtype(), value, std::chars_format::scientific);
  }
  const std::string word = Shortest(tensor.dtype(), value, std::chars_format::fixed);
  return FractionDigits(word) == 0 ? word + ".0" : word;
}

// Lays out a tensor that is neither a scalar nor empty.
class Layout {
 public:
  explicit Layout(const Tensor& tensor)
      : tensor_(tensor), summarized_(tensor.elements() > kMostShownInFull) {}

  std::string Text() {
    words_ = ShownWords();
    size_t width = tensor_.dtype() == DType::kBool ? std::string("False").size() : 0;
    for (const std::string& word : words_) width = std::max(width, word.size());
    for (std::string& word : words_) word.insert(0, width - word.size(), ' ');
    return Block(0);
  }

 private:
  static constexpr int64_t kGap = -1;

  std::vector<int64_t> ShownAlong(size_t axis) const {
    const int64_t size = tensor_.shape()[axis];
    std::vector<int64_t> shown;
    for (int64_t i = 0; i < size; ++i) {
      if (summarized_ && i == kEdgeItems && size > 2 * kEdgeItems) {
        shown.push_back(kGap);
        i = size - kEdgeItems;
      }
      shown.push_back(i);
    }
    return shown;
  }

  Words ShownWords() const {
    std::vector<int64_t> indices = {0};
    for (size_t axis = 0; axis < tensor_.shape().size(); ++axis) {
      std::vector<int64_t> inner;
      for (const int64_t outer : indices) {
        for (const int64_t i : ShownAlong(axis)) {
          if (i != kGap) inner.push_back(outer * tensor_.shape()[axis] + i);
        }
      }
      indices = std::move(inner);
    }
    const DType dtype = tensor_.dtype();
    if (!IsFloat(dtype)) {
      Words words(indices.size());
      std::ranges::transform(indices, words.begin(),
                             [&](int64_t index) { return ExactWord(tensor_, index); });
      return words;
    }
    std::vector<double> values(indices.size());
    std::ranges::transform(indices, values.begin(),
                           [&](int64_t index) { return tensor_.ValueAt(index); });
    return NeedsExponent(dtype, values) ? ScientificWords(dtype, values)
                                        : PositionalWords(dtype, values);
  }

  std::string Block(size_t axis) {
    const size_t rank = tensor_.shape().size();
    if (axis + 1 == rank) return Row();
    const std::string separator = std::string(rank - axis - 1, '\n') + std::string(axis + 1, ' ');
    std::string text = "[";
    for (const int64_t i : ShownAlong(axis)) {
      absl::StrAppend(&text, i == 0 ? "" : separator, i == kGap ? "..." : Block(axis + 1));
    }
    return text + "]";
  }

  std::string Row() {
    // Leave room in the line for `rank` brackets on each side.
    const size_t rank = tensor_.shape().size();
    std::string text = "[";
    size_t column = rank;
    for (const int64_t i : ShownAlong(rank - 1)) {
      const std::string word = i == kGap ? "..." : words_[next_word_++];
      if (i != 0 && column + 1 + word.size() > kLineWidth - rank) {
        absl::StripTrailingAsciiWhitespace(&text);
        absl::StrAppend(&text, "\n", std::string(rank, ' '));
        column = rank;
      } else if (i != 0) {
        text += ' ';
        ++column;
      }
      text += word;
      column += word.size();
    }
    return text + "]";
  }

  const Tensor& tensor_;
  const bool summarized_;
  Words words_;
  size_t next_word_ = 0;
};

}  // namespace

std::string FormatTensor(const Tensor& tensor) {
  if (tensor.shape().empty()) return ScalarWord(tensor);
  if (tensor.elements() == 0) return "[]";
  return Layout(tensor).Text();
}

std::string FormatBytes(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return absl::StrFormat("%.1f %s", amount, kUnits[unit]);
}

}  // namespace halfpipe::cli
