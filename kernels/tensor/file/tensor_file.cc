#include "halfpipe/tensor_file.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/tensor/file/io.h"
#include "kernels/tensor/file/npy.h"
#include "kernels/tensor/file/safetensors.h"
#include "kernels/tensor/file/stored_tensor.h"
#include "kernels/tensor/status_macros.h"

namespace halfpipe {
namespace {

namespace fs = std::filesystem;

enum class Format : uint8_t { kNpy, kSafetensors };

// One open file whose header has been read.
struct Part {
  // Empty for bytes in memory.
  std::string path;
  std::unique_ptr<ByteSource> source;
  std::vector<StoredTensor> tensors;
};

struct Lookalike {
  absl::string_view start;
  absl::string_view cause;
};

// What is most often found in place of weights.
constexpr auto kLookalikes = std::to_array<Lookalike>({
    {"version https://git-lfs", "this is a Git LFS pointer, not the data; run `git lfs pull`"},
    {"PK\x03\x04", "this is a zip archive, as .npz and PyTorch files are; save it as .safetensors"},
    {"GGUF", "this is a GGUF file; convert it to .safetensors"},
    {"<!doctype", "this is a web page; download the file again"},
    {"<html", "this is a web page; download the file again"},
});

// Says what a file that failed to parse really is, where that is plain.
absl::Status Diagnose(const std::string& path, const ByteSource& source, absl::Status status) {
  HP_ASSIGN_OR_RETURN(const std::string start, source.ReadText(0, 32));
  if (start.empty()) status = absl::InvalidArgumentError("the file is empty");
  for (const Lookalike& lookalike : kLookalikes) {
    if (absl::StartsWithIgnoreCase(start, lookalike.start)) {
      status = absl::InvalidArgumentError(lookalike.cause);
    }
  }
  return InContext(path, status);
}

absl::StatusOr<std::unique_ptr<ByteSource>> Open(const std::string& path) {
  absl::StatusOr<std::unique_ptr<ByteSource>> source = ByteSource::Open(path);
  HP_RETURN_IF_ERROR(InContext(path, source.status()));
  return source;
}

absl::StatusOr<std::vector<StoredTensor>> ReadHeader(const ByteSource& source, Format format) {
  if (format == Format::kSafetensors) return ReadSafetensorsHeader(source);
  HP_ASSIGN_OR_RETURN(StoredTensor stored, ReadNpyHeader(source));
  return std::vector{std::move(stored)};
}

absl::StatusOr<Part> ReadPart(const std::string& path, std::unique_ptr<ByteSource> source,
                              Format format) {
  absl::StatusOr<std::vector<StoredTensor>> tensors = ReadHeader(*source, format);
  if (!tensors.ok()) return Diagnose(path, *source, tensors.status());
  return Part{path, std::move(source), *std::move(tensors)};
}

// Keeps only the tensors that the index assigns to this shard.
absl::StatusOr<Part> ReadShard(const std::string& path, const std::vector<std::string>& names) {
  HP_ASSIGN_OR_RETURN(std::unique_ptr<ByteSource> source, Open(path));
  HP_ASSIGN_OR_RETURN(Part part, ReadPart(path, std::move(source), Format::kSafetensors));
  std::set<std::string> missing(names.begin(), names.end());
  std::erase_if(part.tensors,
                [&](const StoredTensor& tensor) { return missing.erase(tensor.name) == 0; });
  if (missing.empty()) return part;
  return absl::InvalidArgumentError(absl::StrCat(path, ": it lacks the tensor ",
                                                 QuoteFileText(*missing.begin()),
                                                 ", which the index places there"));
}

absl::StatusOr<std::vector<Part>> ReadShards(const std::string& index_path) {
  HP_ASSIGN_OR_RETURN(const std::unique_ptr<ByteSource> source, Open(index_path));
  const absl::StatusOr<ShardContents> shards = ReadSafetensorsIndex(*source);
  if (!shards.ok()) return Diagnose(index_path, *source, shards.status());
  // Not resolved: in a Hugging Face cache the index links to a folder where nothing has its name.
  const fs::path folder = fs::path(index_path).parent_path();
  std::vector<Part> parts;
  for (const auto& [shard, names] : *shards) {
    HP_ASSIGN_OR_RETURN(parts.emplace_back(), ReadShard((folder / shard).string(), names));
  }
  return parts;
}

absl::StatusOr<std::string> FindCheckpoint(const std::string& folder) {
  std::error_code error;
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    const fs::path path = fs::path(folder) / name;
    if (fs::exists(fs::symlink_status(path, error))) return path.string();
  }
  std::vector<std::string> indexes;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    std::string path = entry->path().string();
    if (path.ends_with(".safetensors.index.json")) indexes.push_back(std::move(path));
  }
  if (error) return absl::ErrnoToStatus(error.value(), absl::StrCat(folder, ": cannot list"));
  if (indexes.size() == 1) return indexes.front();
  if (indexes.empty()) {
    return absl::NotFoundError(absl::StrCat(
        folder, ": the folder holds no model.safetensors and no *.safetensors.index.json"));
  }
  return absl::InvalidArgumentError(
      absl::StrCat(folder, ": the folder holds several *.safetensors.index.json; name one"));
}

absl::Status LoadInto(TensorFile& file, const Part& part, const StoredTensor& stored,
                      const ReadOptions& options) {
  std::string context = part.path;
  if (file.is_checkpoint) {
    absl::StrAppend(&context, context.empty() ? "" : ": ", "tensor ", QuoteFileText(stored.name));
  }
  const auto warn = [&](const auto&... text) {
    file.warnings.push_back(absl::StrCat(context, context.empty() ? "" : ": ", text...));
  };
  if (stored.type == nullptr) {
    warn("skipped, as its type ", QuoteFileText(stored.type_name), " is not supported");
    return absl::OkStatus();
  }
  if (options.reserve) {
    HP_RETURN_IF_ERROR(
        InContext(context, options.reserve(stored.name, stored.LoadedType(options.float_dtype))));
  }
  absl::StatusOr<FileTensor> loaded = LoadTensor(*part.source, stored, options.float_dtype);
  HP_RETURN_IF_ERROR(InContext(context, loaded.status()));
  if (loaded->overflows > 0) {
    warn("overflow to infinity in ", DTypeName(loaded->tensor.dtype()), " for ", loaded->overflows,
         " of ", loaded->tensor.elements(), " values");
  }
  if (!file.is_checkpoint && stored.end < part.source->size()) {
    warn("the ", part.source->size() - stored.end, " bytes after the first array were not read");
  }
  file.tensors.push_back(*std::move(loaded));
  return absl::OkStatus();
}

absl::StatusOr<TensorFile> Load(std::span<const Part> parts, Format format,
                                const ReadOptions& options) {
  if (options.float_dtype && !IsFloat(*options.float_dtype)) {
    return absl::InvalidArgumentError(absl::StrCat("floats can be loaded as f16, bf16 or f32, not ",
                                                   DTypeName(*options.float_dtype)));
  }
  TensorFile file{.is_checkpoint = format == Format::kSafetensors};
  for (const Part& part : parts) {
    for (const StoredTensor& stored : part.tensors) {
      HP_RETURN_IF_ERROR(LoadInto(file, part, stored, options));
    }
  }
  std::sort(file.tensors.begin(), file.tensors.end(),
            [](const FileTensor& a, const FileTensor& b) { return a.name < b.name; });
  return file;
}

absl::StatusOr<TensorFile> LoadOne(const std::string& path, std::unique_ptr<ByteSource> source,
                                   Format format, const ReadOptions& options) {
  HP_ASSIGN_OR_RETURN(const Part part, ReadPart(path, std::move(source), format));
  return Load({&part, 1}, format, options);
}

std::span<const std::byte> BytesOf(const Tensor& tensor) {
  return {tensor.data(), static_cast<size_t>(tensor.bytes())};
}

}  // namespace

absl::StatusOr<TensorFile> ReadTensorFile(const std::string& path, const ReadOptions& options) {
  std::string file = path;
  if (std::error_code error; fs::is_directory(path, error)) {
    HP_ASSIGN_OR_RETURN(file, FindCheckpoint(path));
  }
  if (absl::EndsWithIgnoreCase(file, ".json")) {
    HP_ASSIGN_OR_RETURN(const std::vector<Part> shards, ReadShards(file));
    return Load(shards, Format::kSafetensors, options);
  }
  HP_ASSIGN_OR_RETURN(std::unique_ptr<ByteSource> source, Open(file));
  const absl::StatusOr<std::string> start = source->ReadText(0, kNpyMagic.size());
  HP_RETURN_IF_ERROR(InContext(file, start.status()));
  const bool is_npy = *start == kNpyMagic || absl::EndsWithIgnoreCase(file, ".npy");
  return LoadOne(file, std::move(source), is_npy ? Format::kNpy : Format::kSafetensors, options);
}

absl::StatusOr<TensorFile> ParseNpy(std::span<const std::byte> bytes, const ReadOptions& options) {
  return LoadOne("", ByteSource::Over(bytes), Format::kNpy, options);
}

absl::StatusOr<TensorFile> ParseSafetensors(std::span<const std::byte> bytes,
                                            const ReadOptions& options) {
  return LoadOne("", ByteSource::Over(bytes), Format::kSafetensors, options);
}

absl::Status WriteNpy(const std::string& path, const Tensor& tensor) {
  const std::string header = MakeNpyHeader(tensor.type());
  return InContext(
      path, ReplaceFile(path, std::array{std::as_bytes(std::span(header)), BytesOf(tensor)}));
}

absl::Status WriteSafetensors(const std::string& path, std::span<const FileTensor> tensors) {
  // With the widest elements first, every tensor is aligned for readers that map the file.
  std::vector<const FileTensor*> ordered;
  for (const int64_t width : {8, 4, 2, 1}) {
    for (const FileTensor& entry : tensors) {
      if (SizeOf(entry.tensor.dtype()) == width) ordered.push_back(&entry);
    }
  }
  const absl::StatusOr<std::string> header = MakeSafetensorsHeader(ordered);
  HP_RETURN_IF_ERROR(InContext(path, header.status()));
  std::vector<std::span<const std::byte>> pieces = {std::as_bytes(std::span(*header))};
  for (const FileTensor* entry : ordered) pieces.push_back(BytesOf(entry->tensor));
  return InContext(path, ReplaceFile(path, pieces));
}

}  // namespace halfpipe
