#include "client/cli/text/reader.h"

#include <iconv.h>

#include <algorithm>
#include <filesystem>
#include <set>
#include <span>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/text/csv_reader.h"
#include "client/cli/text/json_reader.h"
#include "client/cli/text/number.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/file/stored_tensor.h"

namespace halfpipe::cli {
namespace {

constexpr int64_t kSniffedBytes = 4096;

std::string ExtensionOf(const std::string& path) {
  return absl::AsciiStrToLower(std::filesystem::path(path).extension().string());
}

bool IsUtf16(absl::string_view start) {
  return absl::StartsWith(start, "\xff\xfe") || absl::StartsWith(start, "\xfe\xff");
}

// Excel's "Unicode text" and the redirections of Windows PowerShell are UTF-16.
absl::StatusOr<std::string> DecodeUtf16(const ByteSource& source) {
  HP_ASSIGN_OR_RETURN(std::string wide, source.ReadText(0, source.size()));
  std::string text(wide.size() / 2 * 3, '\0');
  char* from = wide.data();
  char* to = text.data();
  size_t unread = wide.size();
  size_t room = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    return absl::InvalidArgumentError("this system cannot decode UTF-16; save the file as UTF-8");
  }
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  if (unread > 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("invalid UTF-16 at byte ", wide.size() - unread));
  }
  text.resize(text.size() - room);
  return text;
}

absl::StatusOr<TensorFile> ReadUtf8(const std::string& extension, const ByteSource& source,
                                    const TextOptions& options) {
  HP_ASSIGN_OR_RETURN(const std::string start, source.ReadText(0, kSniffedBytes));
  const int64_t offset = start.starts_with("\xef\xbb\xbf") ? 3 : 0;
  const size_t first = start.find_first_not_of(" \t\r\n", offset);
  const bool opens = first != std::string::npos && (start[first] == '[' || start[first] == '{');
  if (extension == ".json" || (opens && extension != ".csv" && extension != ".tsv")) {
    HP_ASSIGN_OR_RETURN(const std::string text, source.ReadText(offset, source.size()));
    return ReadJson(text, options.types, options.part);
  }
  const CsvDialect dialect{extension == ".tsv" ? '\t' : ',', options.has_header, options.part};
  return ReadCsv(source, offset, {options.types, dialect});
}

TensorFile WithOverflowWarnings(TensorFile file) {
  for (const auto& [name, tensor, overflows] : file.tensors) {
    if (overflows == 0) continue;
    file.warnings.push_back(absl::StrCat(file.is_checkpoint ? QuoteCell(name) + ": " : "",
                                         OverflowWarning(tensor, overflows)));
  }
  return file;
}

}  // namespace

bool MayBeText(const std::string& path) {
  const std::string extension = ExtensionOf(path);
  if (absl::EndsWithIgnoreCase(path, ".safetensors.index.json")) return false;
  return std::set<std::string>{".csv", ".tsv", ".json", ".txt", ""}.contains(extension);
}

absl::StatusOr<bool> IsText(const ByteSource& source) {
  HP_ASSIGN_OR_RETURN(const std::string start, source.ReadText(0, kSniffedBytes));
  // A .safetensors file starts with a 64-bit length, whose lowest bytes may be anything.
  if (IsUtf16(start)) return start.size() < 8 || start.compare(4, 4, std::string(4, '\0')) != 0;
  // Every binary format has a control character among its first 8 bytes.
  const auto is_control = [](char c) { return absl::ascii_iscntrl(c) && !absl::ascii_isspace(c); };
  return std::ranges::none_of(start.substr(0, 8), is_control) &&
         !absl::StrContains(start, R"("weight_map")");
}

absl::StatusOr<TensorFile> ReadText(const std::string& path, const ByteSource& source,
                                    const TextOptions& options) {
  HP_ASSIGN_OR_RETURN(const std::string start, source.ReadText(0, 2));
  std::string decoded;
  if (IsUtf16(start)) {
    HP_ASSIGN_OR_RETURN(decoded, DecodeUtf16(source));
  }
  const auto in_memory = ByteSource::Over(std::as_bytes(std::span(decoded)));
  HP_ASSIGN_OR_RETURN(TensorFile file,
                      ReadUtf8(ExtensionOf(path), IsUtf16(start) ? *in_memory : source, options));
  return WithOverflowWarnings(std::move(file));
}

bool IsLiteral(absl::string_view text) {
  return (absl::StartsWith(text, "[") && absl::EndsWith(text, "]")) || ParseFloat(text) ||
         ParseBool(text);
}

absl::StatusOr<TensorFile> ReadLiteral(absl::string_view text, TextTypes types) {
  if (absl::StartsWith(text, "[")) {
    HP_ASSIGN_OR_RETURN(TensorFile file, ReadJson(text, types));
    return WithOverflowWarnings(std::move(file));
  }
  Elements elements(types);
  if (!elements.Add(text)) return absl::InvalidArgumentError(elements.WhyRefused(text));
  if (elements.beyond_i64()) return absl::InvalidArgumentError(Elements::WhyBeyondI64(text));
  return WithOverflowWarnings({.tensors = {std::move(elements).Finish({})}});
}

}  // namespace halfpipe::cli
