#include "client/cli/files.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <iostream>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "kernels/tensor/status_macros.h"

namespace halfpipe::cli {
namespace {

bool Exists(const std::string& path) { return access(path.c_str(), F_OK) == 0; }

// Paths and tensors' names may both hold a colon, so the path is the longest that exists.
std::pair<std::string, std::optional<std::string>> SplitSource(const std::string& source) {
  for (size_t end = source.size(); end != std::string::npos && end > 0;
       end = source.rfind(':', end - 1)) {
    if (!Exists(source.substr(0, end))) continue;
    if (end == source.size()) break;
    return {source.substr(0, end), source.substr(end + 1)};
  }
  return {source, std::nullopt};
}

absl::StatusOr<TensorType> ParseType(absl::string_view text) {
  const std::pair<absl::string_view, absl::string_view> parts =
      absl::StrSplit(absl::StripSuffix(text, "]"), absl::MaxSplits('[', 1));
  TensorType type;
  HP_ASSIGN_OR_RETURN(type.dtype, ParseDType(parts.first));
  if (parts.second.empty()) return type;
  for (const absl::string_view size : absl::StrSplit(parts.second, ',')) {
    if (!absl::SimpleAtoi(size, &type.shape.emplace_back())) {
      return absl::InvalidArgumentError(absl::StrCat("'", text, "' is no type like f16[2, 3]"));
    }
  }
  HP_RETURN_IF_ERROR(CheckShape(type.shape));
  return type;
}

absl::StatusOr<Input> ReadInput(const std::string& source, std::optional<DType> dtype) {
  if (source.starts_with('@')) return Input(Resident{source.substr(1)});
  if (source.ends_with(']') && !Exists(SplitSource(source).first)) {
    HP_ASSIGN_OR_RETURN(TensorType type, ParseType(source));
    return Input(std::move(type));
  }
  HP_ASSIGN_OR_RETURN(TensorFile file, ReadSource(source, dtype));
  if (file.tensors.size() != 1) {
    return absl::InvalidArgumentError(absl::StrCat(source, " holds ", file.tensors.size(),
                                                   " tensors; choose one with ", source, ":NAME"));
  }
  return Input(std::move(file.tensors[0].tensor));
}

absl::Status Add(const std::string& name, Input input, Inputs& inputs) {
  if (inputs.emplace(name, std::move(input)).second) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("the input '", name, "' is given twice"));
}

absl::Status AddCheckpoint(const std::string& path, std::optional<DType> dtype, Inputs& inputs) {
  const auto unnamed = [&] {
    return absl::InvalidArgumentError(
        absl::StrCat("'", path,
                     "' is neither NAME=FILE nor a checkpoint; if it is part of the program, put "
                     "the whole program in quotes"));
  };
  if (!Exists(path)) return unnamed();
  HP_ASSIGN_OR_RETURN(TensorFile file, ReadSource(path, dtype));
  if (!file.is_checkpoint) {
    return absl::InvalidArgumentError(absl::StrCat("give the input a name: NAME=", path));
  }
  for (FileTensor& entry : file.tensors) {
    HP_RETURN_IF_ERROR(Add(entry.name, std::move(entry.tensor), inputs));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TensorFile> ReadSource(const std::string& source, std::optional<DType> dtype) {
  const auto [path, chosen] = SplitSource(source);
  HP_ASSIGN_OR_RETURN(TensorFile file, ReadTensorFile(path, {.float_dtype = dtype}));
  for (const std::string& warning : file.warnings) {
    std::cerr << "halfpipe: warning: " << warning << '\n';
  }
  if (!chosen) return file;
  const auto found = std::ranges::find(file.tensors, *chosen, &FileTensor::name);
  if (found == file.tensors.end()) {
    return absl::NotFoundError(absl::StrCat(path, " holds no tensor named '", *chosen, "'"));
  }
  return TensorFile{.tensors = {{.tensor = found->tensor}}};
}

absl::StatusOr<Inputs> ReadInputs(std::span<const std::string> arguments,
                                  std::optional<DType> dtype) {
  Inputs inputs;
  for (const std::string& argument : arguments) {
    const size_t equals = argument.find('=');
    if (equals == std::string::npos || Exists(argument)) {
      HP_RETURN_IF_ERROR(AddCheckpoint(argument, dtype, inputs));
      continue;
    }
    if (equals == 0 || equals + 1 == argument.size()) {
      return absl::InvalidArgumentError(absl::StrCat("'", argument, "' is not NAME=FILE"));
    }
    HP_ASSIGN_OR_RETURN(Input input, ReadInput(argument.substr(equals + 1), dtype));
    HP_RETURN_IF_ERROR(Add(argument.substr(0, equals), std::move(input), inputs));
  }
  return inputs;
}

absl::Status CheckOutputFile(const std::string& path, size_t count) {
  const bool npy = path.ends_with(".npy");
  if (!npy && !path.ends_with(".safetensors")) {
    return absl::InvalidArgumentError(
        absl::StrCat("--out=", path, " ends in neither .npy nor .safetensors"));
  }
  if (count == 0) {
    return absl::InvalidArgumentError("every output is stored, which leaves none for --out");
  }
  if (npy && count > 1) {
    return absl::InvalidArgumentError(absl::StrCat("a .npy file holds one tensor, and there are ",
                                                   count, "; write a .safetensors file"));
  }
  std::error_code unknown;
  if (std::filesystem::is_directory(path, unknown)) return absl::ErrnoToStatus(EISDIR, path);
  const std::filesystem::path folder = std::filesystem::path(path).replace_filename(".");
  if (access(folder.c_str(), W_OK) != 0) return absl::ErrnoToStatus(errno, "cannot write " + path);
  return absl::OkStatus();
}

absl::Status WriteOutputFile(const std::string& path,
                             const std::map<std::string, Tensor>& tensors) {
  HP_RETURN_IF_ERROR(CheckOutputFile(path, tensors.size()));
  if (path.ends_with(".npy")) return WriteNpy(path, tensors.begin()->second);
  std::vector<FileTensor> entries;
  entries.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) entries.push_back({name, tensor});
  return WriteSafetensors(path, entries);
}

}  // namespace halfpipe::cli
