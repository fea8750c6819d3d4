#include "client/cli/print.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <type_traits>

#include "absl/functional/function_ref.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/text/writer.h"
#include "halfpipe/half.h"
#include "kernels/base/check.h"

namespace halfpipe::cli {
namespace {

// NumPy's default print options.
constexpr int64_t kMostShownInFull = 1000;
constexpr int64_t kEdgeItems = 3;
constexpr size_t kLineWidth = 75;
constexpr size_t kMostFractionDigits = 8;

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
      return std::to_chars(first, last, CachedShortestDecimal(rounded), format).ptr;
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

// `least` and `most` are magnitudes, with zeros and infinities left out.
bool NeedsExponent(DType dtype, double least, double most) {
  return most >= (IsHalf(dtype) ? 1e3 : 1e6) || least < RoundTo(dtype, 1e-4) ||
         RoundTo(dtype, most / least) > 1000;
}

// With at least `digits` after the point: padded on the right, so that the points line up.
std::string PositionalWord(DType dtype, double value, size_t digits) {
  std::string word = Shortest(dtype, value, std::chars_format::fixed);
  if (FractionDigits(word) > kMostFractionDigits) {
    word = absl::StrFormat("%.*f", kMostFractionDigits, value);
    word.erase(word.find_last_not_of('0') + 1);
  }
  if (word.find('.') == std::string::npos) word += '.';
  return word.append(digits - std::min(digits, FractionDigits(word)), ' ');
}

std::string ScientificWord(DType dtype, double value, size_t digits) {
  std::string word = Shortest(dtype, value, std::chars_format::scientific);
  if (FractionDigits(word) >= std::max<size_t>(digits, 1)) return word;
  return absl::StrFormat("%#.*e", digits, value);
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
  const double size = std::abs(value);
  if (size != 0 && (NeedsExponent(tensor.dtype(), size, size) || size < 1e-4)) {
    return Shortest(tensor.dtype(), value, std::chars_format::scientific);
  }
  const std::string word = Shortest(tensor.dtype(), value, std::chars_format::fixed);
  return FractionDigits(word) == 0 ? word + ".0" : word;
}

// Lays out a tensor that is neither a scalar nor empty. It goes over the elements several times
// instead of keeping their text, which would take many times the tensor's memory.
class Layout {
 public:
  Layout(const Tensor& tensor, Extent extent, std::ostream& out)
      : tensor_(tensor),
        rank_(tensor.shape().size()),
        summarized_(extent == Extent::kEdges && tensor.elements() > kMostShownInFull),
        out_(out) {}

  void Print() {
    if (IsFloat(tensor_.dtype())) ChooseNotation();
    if (tensor_.dtype() == DType::kBool) width_ = std::string("False").size();
    ForEachShown([&](int64_t index) { width_ = std::max(width_, Word(index).size()); });
    PrintBlock(0, 0);
  }

 private:
  // Whether "..." stands for this position along the axis, and for those up to the far edge.
  bool IsGap(size_t axis, int64_t i) const {
    return summarized_ && i == kEdgeItems && tensor_.shape()[axis] > 2 * kEdgeItems;
  }
  int64_t Next(size_t axis, int64_t i) const {
    return IsGap(axis, i) ? tensor_.shape()[axis] - kEdgeItems : i + 1;
  }

  void ForEachShown(absl::FunctionRef<void(int64_t)> visit, size_t axis = 0,
                    int64_t outer = 0) const {
    if (axis == rank_) return visit(outer);
    const int64_t size = tensor_.shape()[axis];
    for (int64_t i = 0; i < size; i = Next(axis, i)) {
      if (!IsGap(axis, i)) ForEachShown(visit, axis + 1, outer * size + i);
    }
  }

  void ChooseNotation() {
    double least = INFINITY;
    double most = 0;
    ForEachShown([&](int64_t index) {
      const double size = std::abs(tensor_.ValueAt(index));
      if (size == 0 || !std::isfinite(size)) return;
      least = std::min(least, size);
      most = std::max(most, size);
    });
    scientific_ = NeedsExponent(tensor_.dtype(), least, most);
    size_t digits = 0;
    ForEachShown([&](int64_t index) { digits = std::max(digits, FractionDigits(Word(index))); });
    digits_ = digits;
  }

  std::string Word(int64_t index) const {
    if (!IsFloat(tensor_.dtype())) return ExactWord(tensor_, index);
    const double value = tensor_.ValueAt(index);
    if (!std::isfinite(value)) return NotFinite(value);
    return (scientific_ ? ScientificWord : PositionalWord)(tensor_.dtype(), value, digits_);
  }

  void PrintBlock(size_t axis, int64_t outer) {
    const int64_t size = tensor_.shape()[axis];
    if (axis + 1 == rank_) return PrintRow(outer * size);
    const std::string separator = std::string(rank_ - axis - 1, '\n') + std::string(axis + 1, ' ');
    for (int64_t i = 0; i < size; i = Next(axis, i)) {
      out_ << (i == 0 ? "[" : separator);
      if (IsGap(axis, i)) {
        out_ << "...";
      } else {
        PrintBlock(axis + 1, outer * size + i);
      }
    }
    out_ << ']';
  }

  void PrintRow(int64_t first) {
    const size_t axis = rank_ - 1;
    // Each line starts after `rank_` brackets or spaces, and leaves room for as many at its end.
    std::string line;
    out_ << '[';
    for (int64_t i = 0; i < tensor_.shape()[axis]; i = Next(axis, i)) {
      std::string word = "...";
      if (!IsGap(axis, i)) {
        word = Word(first + i);
        word.insert(0, width_ - word.size(), ' ');
      }
      if (i != 0 && line.size() + 1 + word.size() > kLineWidth - 2 * rank_) {
        out_ << absl::StripTrailingAsciiWhitespace(line) << '\n' << std::string(rank_, ' ');
        line.clear();
      } else if (i != 0) {
        line += ' ';
      }
      line += word;
    }
    out_ << line << ']';
  }

  const Tensor& tensor_;
  const size_t rank_;
  const bool summarized_;
  std::ostream& out_;
  bool scientific_ = false;
  size_t digits_ = 0;
  size_t width_ = 0;
};

}  // namespace

void PrintTensor(const Tensor& tensor, Extent extent, std::ostream& out) {
  if (tensor.shape().empty()) {
    out << ScalarWord(tensor);
  } else if (tensor.elements() == 0) {
    out << "[]";
  } else {
    Layout(tensor, extent, out).Print();
  }
  out << '\n';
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
