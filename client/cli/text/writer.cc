#include "client/cli/text/writer.h"

#include <array>
#include <charconv>
#include <cmath>
#include <type_traits>

#include "absl/strings/match.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/file/json.h"
#include "kernels/tensor/visit.h"

namespace halfpipe::cli {
namespace {

class TextWriter {
 public:
  TextWriter(TextFormat format, TextSink sink) : format_(format), sink_(sink) {}

  void Add(absl::string_view text) { buffer_.append(text.data(), text.size()); }

  void AddTensor(const Tensor& tensor) {
    VisitDType(tensor.dtype(), [&]<typename T>(T) {
      const T* next = tensor.view<T>().data();
      if (format_ == TextFormat::kJson) {
        AddArray(tensor.shape(), 0, next);
      } else {
        AddTable(tensor.view<T>(), tensor.shape().size() == 2 ? tensor.shape()[1] : 1);
      }
    });
  }

  absl::Status Finish() {
    if (format_ == TextFormat::kJson) Add("\n");
    Flush();
    return status_;
  }

 private:
  static constexpr size_t kBufferBytes = 256 << 10;

  void Flush() {
    if (status_.ok()) status_ = sink_(buffer_);
    buffer_.clear();
  }

  // False once the sink has failed.
  bool MakeRoom() {
    if (buffer_.size() >= kBufferBytes) Flush();
    return status_.ok();
  }

  template <typename T>
  void AddTable(std::span<const T> values, size_t columns) {
    const char separator = format_ == TextFormat::kTsv ? '\t' : ',';
    for (size_t i = 0; i < values.size() && MakeRoom(); ++i) {
      AddValue(values[i]);
      buffer_ += (i + 1) % columns == 0 ? '\n' : separator;
    }
  }

  template <typename T>
  void AddArray(const Shape& shape, size_t axis, const T*& next) {
    if (axis == shape.size()) return AddValue(*next++);
    Add("[");
    for (int64_t i = 0; i < shape[axis] && MakeRoom(); ++i) {
      if (i > 0) Add(", ");
      AddArray(shape, axis + 1, next);
    }
    Add("]");
  }

  template <typename T>
  void AddValue(T value) {
    if constexpr (std::is_same_v<T, bool>) {
      Add(value ? "true" : "false");
    } else if constexpr (std::is_integral_v<T>) {
      AddNumber(int64_t{value});
    } else if constexpr (std::is_same_v<T, float>) {
      AddFloat(value);
    } else {
      AddFloat(CachedShortestDecimal(value));
    }
  }

  template <typename Float>
  void AddFloat(Float value) {
    const bool json = format_ == TextFormat::kJson;
    if (std::isnan(value)) return Add(json ? R"("NaN")" : "nan");
    if (std::isinf(value) && json) return Add(value < 0 ? R"("-Infinity")" : R"("Infinity")");
    const size_t start = buffer_.size();
    AddNumber(value);
    if (std::isfinite(value) && value == std::trunc(value) &&
        buffer_.find('e', start) == std::string::npos) {
      Add(".0");
    }
  }

  template <typename Number>
  void AddNumber(Number value) {
    std::array<char, 32> text;
    buffer_.append(text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr);
  }

  const TextFormat format_;
  const TextSink sink_;
  std::string buffer_;
  absl::Status status_;
};

}  // namespace

std::optional<TextFormat> ParseTextFormat(absl::string_view name) {
  if (absl::EqualsIgnoreCase(name, "csv")) return TextFormat::kCsv;
  if (absl::EqualsIgnoreCase(name, "tsv")) return TextFormat::kTsv;
  if (absl::EqualsIgnoreCase(name, "json")) return TextFormat::kJson;
  return std::nullopt;
}

absl::Status WriteText(const Tensor& tensor, TextFormat format, TextSink sink) {
  HP_DCHECK(format == TextFormat::kJson || tensor.shape().size() <= 2);
  TextWriter writer(format, sink);
  writer.AddTensor(tensor);
  return writer.Finish();
}

absl::Status WriteJsonObject(const std::map<std::string, Tensor>& tensors, TextSink sink) {
  TextWriter writer(TextFormat::kJson, sink);
  writer.Add("{");
  for (const auto& [name, tensor] : tensors) {
    HP_ASSIGN_OR_RETURN(const std::string key, JsonString(name));
    if (name != tensors.begin()->first) writer.Add(", ");
    writer.Add(key + ": ");
    writer.AddTensor(tensor);
  }
  writer.Add("}");
  return writer.Finish();
}

}  // namespace halfpipe::cli
