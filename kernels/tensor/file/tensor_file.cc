#include "halfpipe/tensor_file.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <iterator>
#include <memory>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/file/byte_source.h"
#include "kernels/tensor/file/checkpoint_folder.h"
#include "kernels/tensor/file/npy.h"
#include "kernels/tensor/file/npz.h"
#include "kernels/tensor/file/output_file.h"
#include "kernels/tensor/file/safetensors.h"
#include "kernels/tensor/file/stored_tensor.h"
#include "kernels/tensor/file/zip.h"

namespace halfpipe {
namespace {

namespace fs = std::filesystem;

enum class Format : uint8_t { kNpy, kNpz, kSafetensors };

// A tensor whose header has been read.
struct Entry {
  // Of the file that holds it. Empty for bytes in memory.
  std::string path;
  std::shared_ptr<const ByteSource> source;
  StoredTensor stored;
};

using Entries = std::vector<Entry>;

struct Lookalike {
  absl::string_view start;
  absl::string_view cause;
};

// Files that are often mistaken for weights, recognized by their first bytes.
constexpr auto kLookalikes = std::to_array<Lookalike>({
    {"version https://git-lfs", "this is a Git LFS pointer, not the data; run `git lfs pull`"},
    {"\x1f\x8b\x08", "this is a gzip file; decompress it first"},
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

absl::StatusOr<std::shared_ptr<const ByteSource>> Open(const std::string& path,
                                                       bool accept_pipe = false) {
  absl::StatusOr<std::unique_ptr<ByteSource>> source = ByteSource::Open(path, accept_pipe);
  HP_RETURN_IF_ERROR(InContext(path, source.status()));
  return *std::move(source);
}

// The first bytes decide. If they match no format, the extension picks the parser, and so the
// error.
absl::StatusOr<Format> FormatOf(const std::string& path, const ByteSource& source) {
  const absl::StatusOr<std::string> start = source.ReadText(0, kNpyMagic.size());
  HP_RETURN_IF_ERROR(InContext(path, start.status()));
  if (*start == kNpyMagic) return Format::kNpy;
  if (IsZip(*start) || absl::EndsWithIgnoreCase(path, ".npz")) return Format::kNpz;
  return absl::EndsWithIgnoreCase(path, ".npy") ? Format::kNpy : Format::kSafetensors;
}

absl::StatusOr<Entries> ParseHeaders(const std::string& path,
                                     const std::shared_ptr<const ByteSource>& source,
                                     Format format) {
  Entries entries;
  if (format == Format::kSafetensors) {
    HP_ASSIGN_OR_RETURN(std::vector<StoredTensor> tensors, ReadSafetensorsHeader(*source));
    for (StoredTensor& stored : tensors) entries.push_back({path, source, std::move(stored)});
  } else if (format == Format::kNpz) {
    HP_ASSIGN_OR_RETURN(std::vector<NpzArray> arrays, ReadNpzHeaders(source));
    for (NpzArray& array : arrays) {
      entries.push_back({path, std::move(array.source), std::move(array.stored)});
    }
  } else {
    HP_ASSIGN_OR_RETURN(StoredTensor stored, ReadNpyHeader(*source));
    if (stored.type == nullptr) {
      return absl::InvalidArgumentError(absl::StrCat(
          "dtype ", QuoteFileText(stored.type_name),
          " is not supported; save it as float16, bfloat16, float32, int32, int64 or bool"));
    }
    entries.push_back({path, source, std::move(stored)});
  }
  return entries;
}

absl::StatusOr<Entries> ReadHeaders(const std::string& path,
                                    const std::shared_ptr<const ByteSource>& source,
                                    Format format) {
  absl::StatusOr<Entries> entries = ParseHeaders(path, source, format);
  if (!entries.ok()) return Diagnose(path, *source, entries.status());
  return entries;
}

// Drops the entries that `names` lacks, and returns the names that no entry has.
std::set<std::string> KeepOnly(std::set<std::string> names, Entries& entries) {
  std::erase_if(entries, [&](const Entry& entry) { return !names.contains(entry.stored.name); });
  for (const Entry& entry : entries) names.erase(entry.stored.name);
  return names;
}

// Takes from each shard only the tensors that the index assigns to it.
absl::StatusOr<Entries> ReadShardHeaders(const std::string& index_path, const ByteSource& index) {
  const absl::StatusOr<ShardContents> shards = ReadSafetensorsIndex(index);
  if (!shards.ok()) return Diagnose(index_path, index, shards.status());
  // Symbolic links are not resolved. In a Hugging Face cache the index links into a folder of
  // blobs, where the shards do not have their names.
  const fs::path folder = fs::path(index_path).parent_path();
  Entries all;
  for (const auto& [shard, names] : *shards) {
    const std::string path = folder / shard;
    HP_ASSIGN_OR_RETURN(const auto source, Open(path));
    HP_ASSIGN_OR_RETURN(Entries entries, ReadHeaders(path, source, Format::kSafetensors));
    if (const auto missing = KeepOnly({names.begin(), names.end()}, entries); !missing.empty()) {
      return absl::InvalidArgumentError(absl::StrCat(path, ": it lacks the tensor ",
                                                     QuoteFileText(*missing.begin()),
                                                     ", which the index places there"));
    }
    std::ranges::move(entries, std::back_inserter(all));
  }
  return all;
}

std::string WhySkipped(const StoredTensor& stored) {
  if (stored.type_name.empty()) return "it is not a .npy file";
  if (stored.type_name == "|O") return "it holds pickled Python objects";
  return absl::StrCat("its type ", QuoteFileText(stored.type_name), " is not supported");
}

// Keeps the entries that the caller wants, and fails unless they yield something.
absl::Status Select(const std::set<std::string>& only, Entries& entries) {
  if (!only.empty()) {
    if (const auto missing = KeepOnly(only, entries); !missing.empty()) {
      return absl::NotFoundError("it holds no tensor named " + QuoteFileText(*missing.begin()));
    }
    for (const auto& [path, source, stored] : entries) {
      if (stored.type == nullptr) return TensorError(stored.name, WhySkipped(stored));
    }
  }
  if (entries.empty()) return absl::InvalidArgumentError("the checkpoint holds no tensor");
  if (std::ranges::any_of(entries, [](auto& entry) { return entry.stored.type != nullptr; })) {
    return absl::OkStatus();
  }
  const StoredTensor& first = entries.front().stored;
  return absl::InvalidArgumentError(absl::StrCat(
      "the checkpoint holds no tensor that can be loaded: ", QuoteFileText(first.name),
      " is skipped, as ", WhySkipped(first),
      entries.size() > 1 ? absl::StrCat("; ", entries.size(), " are skipped in all") : ""));
}

// What an error or warning about this tensor starts with.
std::string ContextOf(const Entry& entry, bool is_checkpoint) {
  if (!is_checkpoint) return entry.path;
  return absl::StrCat(entry.path, entry.path.empty() ? "" : ": ", "tensor ",
                      QuoteFileText(entry.stored.name));
}

absl::Status LoadInto(TensorFile& file, const Entry& entry, std::optional<DType> float_dtype) {
  const auto& [path, source, stored] = entry;
  const std::string context = ContextOf(entry, file.is_checkpoint);
  const auto warn = [&](const auto&... text) {
    file.warnings.push_back(absl::StrCat(context, context.empty() ? "" : ": ", text...));
  };
  if (stored.type == nullptr) {
    warn("skipped, as ", WhySkipped(stored));
    return absl::OkStatus();
  }
  absl::StatusOr<FileTensor> loaded = LoadTensor(*source, stored, float_dtype);
  HP_RETURN_IF_ERROR(InContext(context, loaded.status()));
  if (loaded->overflows > 0) warn(OverflowWarning(loaded->tensor, loaded->overflows));
  if (!file.is_checkpoint && stored.end < source->size()) {
    warn("the ", source->size() - stored.end, " bytes after the first array were not read");
  }
  file.tensors.push_back(*std::move(loaded));
  return absl::OkStatus();
}

absl::StatusOr<TensorFile> Load(const std::string& path, Entries entries, Format format,
                                const ReadOptions& options) {
  if (options.float_dtype && !IsFloat(*options.float_dtype)) {
    return absl::InvalidArgumentError(absl::StrCat("floats can be loaded as f16, bf16 or f32, not ",
                                                   DTypeName(*options.float_dtype)));
  }
  HP_RETURN_IF_ERROR(InContext(path, Select(options.only, entries)));
  TensorFile file{.is_checkpoint = format != Format::kNpy};
  for (const Entry& entry : entries) {
    if (!options.reserve || entry.stored.type == nullptr) continue;
    HP_RETURN_IF_ERROR(InContext(
        ContextOf(entry, file.is_checkpoint),
        options.reserve(entry.stored.name, entry.stored.LoadedType(options.float_dtype))));
  }
  for (const Entry& entry : entries) HP_RETURN_IF_ERROR(LoadInto(file, entry, options.float_dtype));
  std::sort(file.tensors.begin(), file.tensors.end(),
            [](const FileTensor& a, const FileTensor& b) { return a.name < b.name; });
  return file;
}

absl::StatusOr<TensorFile> LoadOne(const std::string& path,
                                   const std::shared_ptr<const ByteSource>& source, Format format,
                                   const ReadOptions& options) {
  HP_ASSIGN_OR_RETURN(Entries entries, ReadHeaders(path, source, format));
  return Load(path, std::move(entries), format, options);
}

absl::Status ReplaceWithPieces(const std::string& path,
                               std::span<const std::span<const std::byte>> pieces) {
  HP_ASSIGN_OR_RETURN(const auto file, OutputFile::Open(path, OutputFile::Access::kSequential));
  for (const std::span<const std::byte> piece : pieces) HP_RETURN_IF_ERROR(file->Write(piece));
  return file->Commit();
}

absl::Status ReplaceWithNpz(const std::string& path, std::span<const FileTensor> tensors) {
  HP_ASSIGN_OR_RETURN(const auto file, OutputFile::Open(path, OutputFile::Access::kSeekable));
  HP_RETURN_IF_ERROR(WriteNpzArrays(tensors, *file));
  return file->Commit();
}

}  // namespace

absl::StatusOr<TensorFile> ReadTensorFile(const std::string& path, const ReadOptions& options) {
  std::string file = path;
  if (std::error_code error; fs::is_directory(path, error)) {
    HP_ASSIGN_OR_RETURN(file, FindCheckpoint(path));
  }
  HP_ASSIGN_OR_RETURN(const auto source, Open(file, options.accept_pipe));
  return ReadOpenTensorFile(file, source, options);
}

absl::StatusOr<TensorFile> ReadOpenTensorFile(const std::string& path,
                                              const std::shared_ptr<const ByteSource>& source,
                                              const ReadOptions& options) {
  if (absl::EndsWithIgnoreCase(path, ".json")) {
    HP_ASSIGN_OR_RETURN(Entries entries, ReadShardHeaders(path, *source));
    return Load(path, std::move(entries), Format::kSafetensors, options);
  }
  HP_ASSIGN_OR_RETURN(const Format format, FormatOf(path, *source));
  return LoadOne(path, source, format, options);
}

absl::StatusOr<TensorFile> ParseNpy(std::span<const std::byte> bytes, const ReadOptions& options) {
  return LoadOne("", ByteSource::Over(bytes), Format::kNpy, options);
}

absl::StatusOr<TensorFile> ParseNpz(std::span<const std::byte> bytes, const ReadOptions& options) {
  return LoadOne("", ByteSource::Over(bytes), Format::kNpz, options);
}

absl::StatusOr<TensorFile> ParseSafetensors(std::span<const std::byte> bytes,
                                            const ReadOptions& options) {
  return LoadOne("", ByteSource::Over(bytes), Format::kSafetensors, options);
}

absl::Status WriteNpy(const std::string& path, const Tensor& tensor) {
  const std::string header = MakeNpyHeader(tensor.type());
  return InContext(
      path, ReplaceWithPieces(path, std::array{std::as_bytes(std::span(header)), BytesOf(tensor)}));
}

absl::Status WriteNpz(const std::string& path, std::span<const FileTensor> tensors) {
  return InContext(path, ReplaceWithNpz(path, tensors));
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
  return InContext(path, ReplaceWithPieces(path, pieces));
}

}  // namespace halfpipe
