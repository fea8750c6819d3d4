#include "client/cli/outputs.h"

#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/console.h"
#include "client/cli/print.h"
#include "halfpipe/tensor_file.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/file/output_file.h"
#include "kernels/tensor/file/stored_tensor.h"

namespace halfpipe::cli {
namespace {

bool IsNpy(const std::string& path) { return absl::EndsWithIgnoreCase(path, ".npy"); }
bool IsNpz(const std::string& path) { return absl::EndsWithIgnoreCase(path, ".npz"); }

absl::Status WriteToStdout(absl::string_view text) {
  return std::cout << text ? absl::OkStatus() : absl::DataLossError("cannot write to stdout");
}

absl::Status WriteTextFile(const std::string& path, const Tensor& tensor, TextFormat format) {
  HP_ASSIGN_OR_RETURN(const auto file, OutputFile::Open(path, OutputFile::Access::kSequential));
  HP_RETURN_IF_ERROR(WriteText(tensor, format, [&](absl::string_view text) {
    return file->Write(std::as_bytes(std::span(text.data(), text.size())));
  }));
  return file->Commit();
}

}  // namespace

absl::StatusOr<Destination> Destination::Choose(const std::string& path,
                                                const std::string& format) {
  Destination destination;
  if (path.empty()) {
    destination.text_ = ParseTextFormat(format);
    if (destination.text_ || format.empty()) return destination;
    return absl::InvalidArgumentError(
        absl::StrCat("--format=", format, " is not json, csv or tsv"));
  }
  const size_t dot = path.rfind('.');
  destination.path_ = path;
  if (dot != std::string::npos) destination.text_ = ParseTextFormat(path.substr(dot + 1));
  if (!format.empty() && (!destination.text_ || destination.text_ != ParseTextFormat(format))) {
    return absl::InvalidArgumentError("--format is for stdout; --out goes by the file's extension");
  }
  if (!destination.text_ && !destination.is_checkpoint() && !IsNpy(path)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--out=", path, " ends in none of .npy, .npz, .safetensors, .csv, .tsv and .json"));
  }
  HP_RETURN_IF_ERROR(InContext(path, OutputFile::Check(path)));
  return destination;
}

bool Destination::is_checkpoint() const {
  return IsNpz(path_) || absl::EndsWithIgnoreCase(path_, ".safetensors");
}

absl::Status Destination::Check(std::span<const TensorInfo> tensors) const {
  if (takes_anything()) return absl::OkStatus();
  if (tensors.empty() && !path_.empty()) {
    return absl::InvalidArgumentError("every output is stored, which leaves none for --out");
  }
  if (tensors.size() > 1 && !is_checkpoint()) {
    return absl::InvalidArgumentError(
        absl::StrCat(path_.empty() ? "a table" : path_, " holds one tensor, and there are ",
                     tensors.size(), "; write a .npz or .safetensors file, or use --format=json"));
  }
  for (const TensorInfo& tensor : tensors) {
    if (!is_table() || tensor.type.shape.size() <= 2) continue;
    return absl::InvalidArgumentError(absl::StrCat("a table has at most 2 dimensions, and '",
                                                   tensor.name, "' is ", tensor.type.ToString(),
                                                   "; reshape it, or write JSON"));
  }
  return absl::OkStatus();
}

absl::Status Destination::Deliver(const std::map<std::string, Tensor>& tensors) const {
  std::vector<TensorInfo> infos;
  infos.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) infos.push_back({name, tensor.type()});
  HP_RETURN_IF_ERROR(Check(infos));
  if (path_.empty()) return Print(tensors);
  HP_RETURN_IF_ERROR(Save(tensors));
  const auto is_bf16 = [](const TensorInfo& info) { return info.type.dtype == DType::kBf16; };
  if ((IsNpy(path_) || IsNpz(path_)) && std::ranges::any_of(infos, is_bf16)) {
    Warn(path_ +
         ": NumPy has no bf16, and loads it as raw bytes (V2); for the numbers, use "
         "array.view(ml_dtypes.bfloat16)");
  }
  return absl::OkStatus();
}

absl::Status Destination::Print(const std::map<std::string, Tensor>& tensors) const {
  if (text_ == TextFormat::kJson) return WriteJsonObject(tensors, WriteToStdout);
  for (const auto& [name, tensor] : tensors) {
    if (text_) return WriteText(tensor, *text_, WriteToStdout);
    PrintType(name, tensor.type());
    // A person can see the "..." that stands for the rest, but a program would miss it.
    PrintTensor(tensor, isatty(STDOUT_FILENO) != 0 ? Extent::kEdges : Extent::kAll, std::cout);
  }
  return absl::OkStatus();
}

absl::Status Destination::Save(const std::map<std::string, Tensor>& tensors) const {
  if (text_) return InContext(path_, WriteTextFile(path_, tensors.begin()->second, *text_));
  if (IsNpy(path_)) return WriteNpy(path_, tensors.begin()->second);
  std::vector<FileTensor> entries;
  entries.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) entries.push_back({name, tensor});
  return IsNpz(path_) ? WriteNpz(path_, entries) : WriteSafetensors(path_, entries);
}

void PrintType(const std::string& name, const TensorType& type) {
  std::cout << name << ": " << type.ToString() << '\n';
}

}  // namespace halfpipe::cli
