#include "client/cli/inputs.h"

#include <unistd.h>

#include <filesystem>
#include <tuple>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "client/cli/console.h"
#include "client/cli/text/number.h"
#include "client/cli/text/reader.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/file/stored_tensor.h"

namespace halfpipe::cli {
namespace {

bool Exists(const std::string& path) { return access(PathOf(path).c_str(), F_OK) == 0; }

// Paths and tensors' names may both hold a colon, so the path is the longest that exists.
std::pair<std::string, std::optional<std::string>> SplitAtTensor(const std::string& source) {
  for (size_t end = source.size(); end != std::string::npos && end > 0;
       end = source.rfind(':', end - 1)) {
    if (!Exists(source.substr(0, end))) continue;
    if (end == source.size()) break;
    return {PathOf(source.substr(0, end)), source.substr(end + 1)};
  }
  return {PathOf(source), std::nullopt};
}

absl::StatusOr<TensorType> ParseType(absl::string_view text) {
  const std::pair<absl::string_view, absl::string_view> parts =
      absl::StrSplit(absl::StripSuffix(text, "]"), absl::MaxSplits('[', 1));
  TensorType type;
  HP_ASSIGN_OR_RETURN(type.dtype, ParseDType(parts.first));
  if (parts.second.empty()) return type;
  for (const absl::string_view size : absl::StrSplit(parts.second, ',')) {
    if (!absl::SimpleAtoi(size, &type.shape.emplace_back())) {
      return absl::InvalidArgumentError(absl::StrCat("'", text, "' is no type like f16[2, 3]; for ",
                                                     "values of a type, write f16:[0.5, 2]"));
    }
  }
  HP_RETURN_IF_ERROR(CheckShape(type.shape));
  return type;
}

absl::Status Add(const std::string& name, Input input, Inputs& inputs) {
  if (inputs.emplace(name, std::move(input)).second) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the input '", name, "' is given twice"));
}

// Puts `context` before the error, or before each warning.
absl::StatusOr<TensorFile> About(const std::string& context, absl::StatusOr<TensorFile> file) {
  HP_RETURN_IF_ERROR(InContext(context, file.status()));
  for (std::string& warning : file->warnings) warning = absl::StrCat(context, ": ", warning);
  return file;
}

// For text that names no file, but may have been meant as a literal.
absl::Status CheckNotMistypedLiteral(const std::string& text) {
  if (text.starts_with('[')) {
    return absl::InvalidArgumentError(
        QuoteCell(text) + " is no file, and lacks a closing ]; put a list with spaces in quotes");
  }
  if (absl::StrContains(text, ',') && text.find_first_not_of("0123456789+-.,e() ") == text.npos) {
    return absl::InvalidArgumentError(
        QuoteCell(text) +
        " is no file or number; write a decimal point as in 0.5, and a list as "
        "in [3, 5]");
  }
  return absl::OkStatus();
}

}  // namespace

std::string PathOf(const std::string& argument) {
  return argument == "-" ? "/dev/stdin" : argument;
}

// [TYPE:]PATH[:TENSOR], or [TYPE:]LITERAL.
struct InputReader::Source {
  explicit Source(std::string text) {
    const size_t colon = text.find(':');
    if (colon != std::string::npos && !Exists(SplitAtTensor(text).first)) {
      if (const absl::StatusOr<DType> named = ParseDType(text.substr(0, colon)); named.ok()) {
        dtype = *named;
        text.erase(0, colon + 1);
      }
    }
    is_literal = IsLiteral(text);
    if (is_literal) {
      path = std::move(text);
    } else {
      std::tie(path, tensor) = SplitAtTensor(text);
    }
  }

  std::optional<DType> dtype;
  bool is_literal = false;
  // Or the literal.
  std::string path;
  std::optional<std::string> tensor;
};

absl::StatusOr<TensorFile> InputReader::ReadFile(const Source& source) {
  const std::string& path = source.path;
  ReadOptions options{.float_dtype = float_dtype_};
  if (source.dtype && IsFloat(*source.dtype)) options.float_dtype = source.dtype;
  if (source.tensor) options.only = {*source.tensor};
  std::error_code error;
  if (std::filesystem::is_directory(path, error)) return ReadTensorFile(path, options);
  if (!Exists(path)) HP_RETURN_IF_ERROR(CheckNotMistypedLiteral(path));

  std::shared_ptr<const ByteSource> bytes = pipes_[path];
  if (bytes == nullptr) {
    absl::StatusOr<std::unique_ptr<ByteSource>> opened = ByteSource::Open(path, true);
    HP_RETURN_IF_ERROR(InContext(path, opened.status()));
    bytes = *std::move(opened);
    if (!std::filesystem::is_regular_file(path, error)) pipes_[path] = bytes;
  }
  const absl::StatusOr<bool> is_text = MayBeText(path) ? IsText(*bytes) : false;
  HP_RETURN_IF_ERROR(InContext(path, is_text.status()));
  if (!*is_text) return ReadOpenTensorFile(path, bytes, options);

  const TextTypes types{float_dtype_.value_or(DType::kF32), source.dtype};
  HP_ASSIGN_OR_RETURN(TensorFile file,
                      About(path, ReadText(path, *bytes, {types, has_header_, source.tensor})));
  if (float_dtype_ && !source.dtype && !file.is_checkpoint &&
      file.tensors[0].tensor.dtype() == DType::kI64) {
    file.warnings.push_back(absl::StrCat(path, ": it holds only integers, which --dtype leaves as ",
                                         "i64; to convert them, put ", DTypeName(*float_dtype_),
                                         ": before the path"));
  }
  return file;
}

absl::StatusOr<TensorFile> InputReader::ReadSource(const std::string& text) {
  const Source source(text);
  const std::string& path = source.path;
  if (source.is_literal && Exists(path)) {
    Warn(absl::StrCat(path, " is taken as a literal; for the file of that name, write ./", path));
  }
  const TextTypes types{float_dtype_.value_or(DType::kF32), source.dtype};
  HP_ASSIGN_OR_RETURN(TensorFile file, source.is_literal
                                           ? About(QuoteCell(path), ReadLiteral(path, types))
                                           : ReadFile(source));
  for (const std::string& warning : file.warnings) Warn(warning);
  for (const FileTensor& entry : file.tensors) {
    if (!source.dtype || source.dtype == entry.tensor.dtype()) continue;
    return absl::InvalidArgumentError(absl::StrCat(
        path, " holds ", entry.tensor.type().ToString(), ", and a binary file's floats can only ",
        "become other floats; cast it in the program, as in ", DTypeName(*source.dtype), "(x)"));
  }
  if (source.tensor) return TensorFile{.tensors = {{.tensor = file.tensors[0].tensor}}};
  return file;
}

absl::StatusOr<Input> InputReader::ReadInput(const std::string& source) {
  if (source.starts_with('@')) return Input(Resident{source.substr(1)});
  if (source.ends_with(']') && !Source(source).is_literal && !Exists(Source(source).path)) {
    HP_ASSIGN_OR_RETURN(TensorType type, ParseType(source));
    return Input(std::move(type));
  }
  HP_ASSIGN_OR_RETURN(TensorFile file, ReadSource(source));
  if (file.tensors.size() != 1) {
    return absl::InvalidArgumentError(absl::StrCat(source, " holds ", file.tensors.size(),
                                                   " tensors; choose one with ", source, ":NAME"));
  }
  return Input(std::move(file.tensors[0].tensor));
}

absl::Status InputReader::AddCheckpoint(const std::string& path, Inputs& inputs) {
  if (!Exists(path) || (path == "-" && isatty(STDIN_FILENO) != 0)) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", path,
                     "' is neither NAME=FILE nor a checkpoint; if it is part of the program, put "
                     "the whole program in quotes"));
  }
  HP_ASSIGN_OR_RETURN(TensorFile file, ReadSource(IsLiteral(path) ? "./" + path : path));
  if (!file.is_checkpoint) {
    return absl::InvalidArgumentError(absl::StrCat("give the input a name: NAME=", path));
  }
  for (FileTensor& entry : file.tensors) {
    HP_RETURN_IF_ERROR(Add(entry.name, std::move(entry.tensor), inputs));
  }
  return absl::OkStatus();
}

absl::StatusOr<Inputs> InputReader::ReadInputs(std::span<const std::string> arguments) {
  Inputs inputs;
  for (const std::string& argument : arguments) {
    const size_t equals = argument.find('=');
    if (equals == std::string::npos || Exists(argument)) {
      HP_RETURN_IF_ERROR(AddCheckpoint(argument, inputs));
      continue;
    }
    if (equals == 0 || equals + 1 == argument.size()) {
      return absl::InvalidArgumentError(absl::StrCat("'", argument, "' is not NAME=FILE"));
    }
    HP_ASSIGN_OR_RETURN(Input input, ReadInput(argument.substr(equals + 1)));
    HP_RETURN_IF_ERROR(Add(argument.substr(0, equals), std::move(input), inputs));
  }
  return inputs;
}

}  // namespace halfpipe::cli
