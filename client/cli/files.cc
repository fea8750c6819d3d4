#include "client/cli/files.h"

#include <unistd.h>

#include <iostream>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/file/output_file.h"
#include "kernels/tensor/file/stored_tensor.h"

namespace halfpipe::cli {
namespace {

bool Exists(const std::string& path) { return access(PathOf(path).c_str(), F_OK) == 0; }

// Paths and tensors' names may both hold a colon, so the path is the longest that exists.
std::pair<std::string, std::optional<std::string>> SplitSource(const std::string& source) {
  for (size_t end = source.size(); end != std::string::npos && end > 0;
       end = source.rfind(':', end - 1)) {
    if (!Exists(source.substr(0, end))) continue;
    if (end == source.size()) break;
    return {PathOf(source.substr(0, end)), source.substr(end + 1)};
  }
  return {PathOf(source), std::nullopt};
}

absl::StatusOr<TensorFile> Read(const std::string& path, std::optional<DType> dtype,
                                std::set<std::string> only = {}) {
  HP_ASSIGN_OR_RETURN(
      TensorFile file,
      ReadTensorFile(path, {.float_dtype = dtype, .only = std::move(only), .accept_pipe = true}));
  for (const std::string& warning : file.warnings) {
    std::cerr << "halfpipe: warning: " << warning << '\n';
  }
  return file;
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
  if (!Exists(path) || (path == "-" && isatty(STDIN_FILENO) != 0)) return unnamed();
  HP_ASSIGN_OR_RETURN(TensorFile file, Read(PathOf(path), dtype));
  if (!file.is_checkpoint) {
    return absl::InvalidArgumentError(absl::StrCat("give the input a name: NAME=", path));
  }
  for (FileTensor& entry : file.tensors) {
    HP_RETURN_IF_ERROR(Add(entry.name, std::move(entry.tensor), inputs));
  }
  return absl::OkStatus();
}

// The inputs given as NAME=PATH:TENSOR for one PATH, as a map from TENSOR to NAME.
using Choices = std::multimap<std::string, std::string>;

// Reads the checkpoint once for all of them, as a pipe cannot be read twice.
absl::Status AddChoices(const std::string& path, const Choices& choices, std::optional<DType> dtype,
                        Inputs& inputs) {
  std::set<std::string> only;
  for (const auto& [tensor, input] : choices) only.insert(tensor);
  HP_ASSIGN_OR_RETURN(const TensorFile file, Read(path, dtype, std::move(only)));
  for (const FileTensor& entry : file.tensors) {
    for (auto [choice, end] = choices.equal_range(entry.name); choice != end; ++choice) {
      HP_RETURN_IF_ERROR(Add(choice->second, entry.tensor, inputs));
    }
  }
  return absl::OkStatus();
}

bool IsNpy(const std::string& path) { return absl::EndsWithIgnoreCase(path, ".npy"); }
bool IsNpz(const std::string& path) { return absl::EndsWithIgnoreCase(path, ".npz"); }

absl::Status CheckOutputFormat(const std::string& path, size_t count) {
  if (!IsNpy(path) && !IsNpz(path) && !absl::EndsWithIgnoreCase(path, ".safetensors")) {
    return absl::InvalidArgumentError(
        absl::StrCat("--out=", path, " ends in none of .npy, .npz and .safetensors"));
  }
  if (count == 0) {
    return absl::InvalidArgumentError("every output is stored, which leaves none for --out");
  }
  if (IsNpy(path) && count > 1) {
    return absl::InvalidArgumentError(absl::StrCat("a .npy file holds one tensor, and there are ",
                                                   count, "; write a .npz or .safetensors file"));
  }
  return absl::OkStatus();
}

}  // namespace

std::string PathOf(const std::string& argument) {
  return argument == "-" ? "/dev/stdin" : argument;
}

absl::StatusOr<TensorFile> ReadSource(const std::string& source, std::optional<DType> dtype) {
  const auto [path, chosen] = SplitSource(source);
  if (!chosen) return Read(path, dtype);
  HP_ASSIGN_OR_RETURN(const TensorFile file, Read(path, dtype, {*chosen}));
  return TensorFile{.tensors = {{.tensor = file.tensors[0].tensor}}};
}

absl::StatusOr<Inputs> ReadInputs(std::span<const std::string> arguments,
                                  std::optional<DType> dtype) {
  Inputs inputs;
  std::map<std::string, Choices> choices_by_path;
  for (const std::string& argument : arguments) {
    const size_t equals = argument.find('=');
    if (equals == std::string::npos || Exists(argument)) {
      HP_RETURN_IF_ERROR(AddCheckpoint(argument, dtype, inputs));
      continue;
    }
    if (equals == 0 || equals + 1 == argument.size()) {
      return absl::InvalidArgumentError(absl::StrCat("'", argument, "' is not NAME=FILE"));
    }
    const std::string name = argument.substr(0, equals);
    const std::string source = argument.substr(equals + 1);
    if (const auto [path, chosen] = SplitSource(source); chosen && !source.starts_with('@')) {
      choices_by_path[path].emplace(*chosen, name);
      continue;
    }
    HP_ASSIGN_OR_RETURN(Input input, ReadInput(source, dtype));
    HP_RETURN_IF_ERROR(Add(name, std::move(input), inputs));
  }
  for (const auto& [path, choices] : choices_by_path) {
    HP_RETURN_IF_ERROR(AddChoices(path, choices, dtype, inputs));
  }
  return inputs;
}

absl::Status CheckOutputFile(const std::string& path, size_t count) {
  HP_RETURN_IF_ERROR(CheckOutputFormat(path, count));
  return InContext(path, OutputFile::Check(path));
}

absl::Status WriteOutputFile(const std::string& path,
                             const std::map<std::string, Tensor>& tensors) {
  HP_RETURN_IF_ERROR(CheckOutputFormat(path, tensors.size()));
  if (IsNpy(path)) return WriteNpy(path, tensors.begin()->second);
  std::vector<FileTensor> entries;
  entries.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) entries.push_back({name, tensor});
  return IsNpz(path) ? WriteNpz(path, entries) : WriteSafetensors(path, entries);
}

}  // namespace halfpipe::cli
