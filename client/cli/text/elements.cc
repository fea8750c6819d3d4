#include "client/cli/text/elements.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>
#include <span>
#include <type_traits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cli/text/number.h"
#include "kernels/base/check.h"
#include "kernels/tensor/visit.h"

namespace halfpipe::cli {
namespace {

// For a type that the user chose, 3.0 and 1e3 are integers too.
std::optional<int64_t> ParseWholeNumber(absl::string_view text) {
  if (const std::optional<int64_t> integer = ParseInteger(text)) return integer;
  const std::optional<double> value = ParseFloat(text);
  if (!value || *value != std::trunc(*value) || std::abs(*value) >= 0x1p53) return std::nullopt;
  return static_cast<int64_t>(*value);
}

template <typename T>
bool IsInfinite(T value) {
  using std::isinf;
  return isinf(value);
}

// Reads a number that needs no special care, and returns its end. Null for any other text.
template <typename T>
const char* ScanPlain(const char* first, const char* last, T& element) {
  if constexpr (std::is_integral_v<T>) {
    // Up to 18 digits cannot overflow, and checking for that takes most of from_chars' time.
    const bool negative = first != last && *first == '-';
    const char* const digits = first + (negative ? 1 : 0);
    const char* const limit = digits + std::min<ptrdiff_t>(last - digits, 18);
    const char* end = digits;
    int64_t value = 0;
    for (; end != limit && *end >= '0' && *end <= '9'; ++end) value = value * 10 + (*end - '0');
    element = negative ? -value : value;
    return end == digits || (negative && value == 0) ? nullptr : end;
  } else {
    double value = 0;
    const char* const end = ScanFloat<T>(first, last, value);
    element = static_cast<T>(value);
    return IsInfinite(element) ? nullptr : end;
  }
}

// Returns the start of the next line, or null.
template <typename T>
const char* ScanPlainRow(const char* at, const char* last, char separator, std::span<T> row) {
  for (T& element : row) {
    if (&element != row.data() && *at++ != separator) return nullptr;
    while (at != last && *at == ' ') ++at;
    at = ScanPlain(at, last, element);
    if (at == nullptr || at == last) return nullptr;
  }
  if (*at == '\r' && at + 1 != last) ++at;
  return *at == '\n' ? at + 1 : nullptr;
}

}  // namespace

template <typename T>
int64_t Elements::AddPlainRowsAs(absl::string_view& text, char separator, int64_t columns) {
  for (int64_t rows = 0;; ++rows) {
    Reserve((count_ + columns) * sizeof(T));
    const std::span row(reinterpret_cast<T*>(bytes_.get()) + count_, columns);
    const char* const next = ScanPlainRow(text.begin(), text.end(), separator, row);
    if (next == nullptr) return rows;
    text.remove_prefix(next - text.begin());
    count_ += columns;
  }
}

int64_t Elements::AddPlainRows(absl::string_view& text, char separator, int64_t columns) {
  if (dtype_ == DType::kI64) return AddPlainRowsAs<int64_t>(text, separator, columns);
  if (!dtype_ || !IsFloat(*dtype_) || beyond_i64()) return 0;
  return VisitFloatType(*dtype_,
                        [&]<typename T>(T) { return AddPlainRowsAs<T>(text, separator, columns); });
}

template <typename T>
bool Elements::AddAs(absl::string_view text) {
  T element{};
  if constexpr (std::is_same_v<T, bool>) {
    std::optional<int64_t> value = ParseBool(text);
    if (!value && types_.forced) value = ParseWholeNumber(text);
    if (value != 0 && value != 1) return false;
    element = value == 1;
  } else if constexpr (std::is_integral_v<T>) {
    const std::optional<int64_t> value =
        types_.forced ? ParseWholeNumber(text) : ParseInteger(text);
    if (!value || !std::in_range<T>(*value)) return false;
    if (*value == 0 && text[0] == '-') negative_zeros_.push_back(count_);
    element = static_cast<T>(*value);
  } else {
    const std::optional<double> value = ParseFloat<T>(text);
    if (!value) return false;
    has_float_ = has_float_ || !IsIntegerText(text);
    element = static_cast<T>(*value);
    if (IsInfinite(element) && std::isfinite(*value)) ++overflows_;
  }
  const int64_t offset = count_++ * int64_t{sizeof(T)};
  if (offset + int64_t{sizeof(T)} > capacity_) Reserve(offset + sizeof(T));
  std::memcpy(bytes_.get() + offset, &element, sizeof(T));
  return true;
}

bool Elements::Add(absl::string_view text) {
  if (!dtype_) dtype_ = ParseBool(text) ? DType::kBool : DType::kI64;
  if (VisitDType(*dtype_, [&]<typename T>(T) { return AddAs<T>(text); })) return true;
  if (types_.forced || dtype_ != DType::kI64 || !ParseFloat(text)) return false;
  ConvertToFloats();
  return Add(text);
}

std::string Elements::WhyRefused(absl::string_view text) const {
  if (!ParseFloat(text)) {
    if (dtype_ != DType::kBool || IsMissingValue(text)) return WhyNotANumber(text);
    return QuoteCell(text) + " is neither true nor false";
  }
  if (!types_.forced) return QuoteCell(text) + " is a number among booleans";
  return absl::StrCat(DTypeName(*types_.forced), " cannot hold ", QuoteCell(text));
}

std::string Elements::WhyBeyondI64(absl::string_view text) {
  return QuoteCell(text) + " is too large for i64; to read floats, put f32: before the input";
}

void Elements::ConvertToFloats() {
  dtype_ = types_.floats;
  VisitFloatType(types_.floats, [&]<typename T>(T zero) {
    std::byte* const bytes = bytes_.get();
    for (int64_t i = 0; i < count_; ++i) {
      int64_t integer = 0;
      std::memcpy(&integer, bytes + i * sizeof(integer), sizeof(integer));
      const auto element = static_cast<T>(integer);
      if (IsInfinite(element)) ++overflows_;
      std::memcpy(bytes + i * sizeof(T), &element, sizeof(T));
    }
    const T negative_zero = -zero;
    for (const int64_t i : negative_zeros_) {
      std::memcpy(bytes + i * sizeof(T), &negative_zero, sizeof(T));
    }
  });
  negative_zeros_.clear();
}

void Elements::Reserve(int64_t bytes) {
  if (bytes <= capacity_) return;
  capacity_ = std::max({bytes, 2 * capacity_, int64_t{64}});
  std::byte* const old = bytes_.release();
  auto* const grown = static_cast<std::byte*>(std::realloc(old, capacity_));
  bytes_.reset(grown != nullptr ? grown : old);
  if (grown == nullptr) throw std::bad_alloc();
}

Elements Elements::Continuation() const {
  Elements next(types_);
  next.dtype_ = dtype_;
  next.has_float_ = has_float_;
  return next;
}

void Elements::Append(Elements more) {
  if (more.count_ == 0) return;
  if (dtype_ && dtype_ != more.dtype_) (dtype_ == DType::kI64 ? *this : more).ConvertToFloats();
  dtype_ = more.dtype_;
  const int64_t size = SizeOf(dtype_.value_or(DType::kI64));
  Reserve((count_ + more.count_) * size);
  std::memcpy(bytes_.get() + count_ * size, more.bytes_.get(), more.count_ * size);
  for (const int64_t i : more.negative_zeros_) negative_zeros_.push_back(count_ + i);
  count_ += more.count_;
  overflows_ += more.overflows_;
  has_float_ = has_float_ || more.has_float_;
}

FileTensor Elements::Finish(Shape shape) && {
  HP_DCHECK(ElementCount(shape) == count_);
  Reserve(1);
  return {.tensor = Tensor({dtype_.value_or(DType::kI64), std::move(shape)}, std::move(bytes_)),
          .overflows = overflows_};
}

}  // namespace halfpipe::cli
