#include "kernels/tensor/file/safetensors.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/file/json.h"

namespace halfpipe {
namespace {

using Kind = JsonValue::Kind;

constexpr int64_t kLengthBytes = sizeof(uint64_t);
// The format's own limit.
constexpr int64_t kMaxJsonBytes = 100'000'000;
constexpr absl::string_view kMetadataKey = "__metadata__";

// Gathers {"name": {"dtype": "F16", "shape": [2, 3], "data_offsets": [0, 12]}, ...}.
class HeaderParser {
 public:
  absl::StatusOr<std::vector<StoredTensor>> Parse(absl::string_view json) {
    HP_RETURN_IF_ERROR(WalkJson(json, [this](const JsonValue& value) { return Visit(value); }));
    HP_RETURN_IF_ERROR(FinishEntry());
    return std::move(tensors_);
  }

 private:
  struct Entry {
    std::string name;
    std::string dtype;
    std::optional<Shape> shape;
    std::optional<Shape> offsets;
  };

  absl::Status Visit(const JsonValue& value) {
    if (value.path.empty()) {
      if (value.kind == Kind::kObject) return absl::OkStatus();
      return absl::InvalidArgumentError("the header is not a JSON object");
    }
    if (value.path[0] == kMetadataKey) return absl::OkStatus();
    if (value.path.size() == 1) {
      HP_RETURN_IF_ERROR(FinishEntry());
      entry_ = Entry{.name = value.path[0]};
    } else if (value.path[1] == "shape") {
      return VisitCounts(value, entry_->shape);
    } else if (value.path[1] == "data_offsets") {
      return VisitCounts(value, entry_->offsets);
    } else if (value.path[1] == "dtype" && value.path.size() == 2) {
      entry_->dtype = std::string(value.text);
    }
    return absl::OkStatus();
  }

  static absl::Status VisitCounts(const JsonValue& value, std::optional<Shape>& counts) {
    constexpr size_t kMaxCounts = 64;
    if (value.path.size() == 2 && value.kind == Kind::kArray) {
      counts.emplace();
    } else if (value.path.size() == 3 && value.kind == Kind::kCount &&
               counts->size() < kMaxCounts) {
      counts->push_back(value.count);
    } else {
      return TensorError(value.path[0],
                         absl::StrCat("'", value.path[1], "' is not a short list of sizes"));
    }
    return absl::OkStatus();
  }

  absl::Status FinishEntry() {
    if (!entry_) return absl::OkStatus();
    const auto& [name, dtype, shape, offsets] = *entry_;
    if (dtype.empty() || !shape || !offsets) {
      return TensorError(name, "it lacks 'dtype', 'shape' or 'data_offsets'");
    }
    if (offsets->size() != 2 || offsets->front() > offsets->back()) {
      return TensorError(name, "'data_offsets' is not a begin and an end");
    }
    if (!names_.insert(name).second) return TensorError(name, "it is listed twice");
    const StoredType* type = FindSafetensorsType(dtype);
    if (type != nullptr) {
      if (const absl::Status status = CheckShape(*shape); !status.ok()) {
        return TensorError(name, status.message());
      }
      const int64_t wanted = ElementCount(*shape) * type->bytes;
      const int64_t given = offsets->back() - offsets->front();
      if (wanted != given) {
        return TensorError(name, absl::StrCat(dtype, "[", absl::StrJoin(*shape, ", "), "] takes ",
                                              wanted, " bytes, but its offsets span ", given));
      }
    }
    tensors_.push_back({name, dtype, type, *shape, offsets->front(), offsets->back()});
    return absl::OkStatus();
  }

  std::optional<Entry> entry_;
  std::set<std::string> names_;
  std::vector<StoredTensor> tensors_;
};

// Checks that the tensors cover the data exactly once, and turns their offsets into file offsets.
// Overlapping tensors would let a small file claim any amount of memory.
absl::Status PlaceInFile(std::vector<StoredTensor>& tensors, int64_t data_begin,
                         int64_t file_bytes) {
  std::sort(tensors.begin(), tensors.end(), [](const StoredTensor& a, const StoredTensor& b) {
    return std::tie(a.begin, a.end) < std::tie(b.begin, b.end);
  });
  int64_t covered = 0;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.begin != covered) {
      return TensorError(tensor.name, tensor.begin < covered
                                          ? "its bytes overlap another tensor's"
                                          : "the bytes before it belong to no tensor");
    }
    covered = tensor.end;
  }
  const int64_t spare = file_bytes - data_begin - covered;
  if (spare < 0) return TruncatedError(static_cast<uint64_t>(covered) + data_begin, file_bytes);
  if (spare > 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the last ", spare, " bytes of the file belong to no tensor"));
  }
  for (StoredTensor& tensor : tensors) {
    tensor.begin += data_begin;
    tensor.end += data_begin;
  }
  return absl::OkStatus();
}

// An index is often downloaded, so it is not trusted to name files outside its own folder.
bool StaysInFolder(absl::string_view path) {
  return !path.empty() && path.front() != '/' &&
         std::none_of(path.begin(), path.end(), [](unsigned char c) { return c < ' '; }) &&
         !absl::StrContains(absl::StrCat("/", path, "/"), "/../");
}

}  // namespace

absl::StatusOr<std::vector<StoredTensor>> ReadSafetensorsHeader(const ByteSource& source) {
  HP_ASSIGN_OR_RETURN(const std::string start, source.ReadText(0, kLengthBytes));
  if (std::ssize(start) < kLengthBytes) return TruncatedError(kLengthBytes, source.size());
  uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length == 0 || length > kMaxJsonBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("not a .safetensors file: it starts with ", QuoteFileText(start),
                     ", which claims a header of ", length, " bytes"));
  }
  const int64_t data_begin = kLengthBytes + static_cast<int64_t>(length);
  if (data_begin > source.size()) return TruncatedError(data_begin, source.size());
  HP_ASSIGN_OR_RETURN(const std::string json, source.ReadText(kLengthBytes, length));
  HP_ASSIGN_OR_RETURN(std::vector<StoredTensor> tensors, HeaderParser().Parse(json));
  HP_RETURN_IF_ERROR(PlaceInFile(tensors, data_begin, source.size()));
  return tensors;
}

absl::StatusOr<ShardContents> ReadSafetensorsIndex(const ByteSource& source) {
  if (source.size() > kMaxJsonBytes) {
    return absl::InvalidArgumentError(absl::StrCat("the index has ", source.size(),
                                                   " bytes, above the limit of ", kMaxJsonBytes));
  }
  HP_ASSIGN_OR_RETURN(const std::string json, source.ReadText(0, source.size()));
  ShardContents shards;
  std::set<std::string> names;
  HP_RETURN_IF_ERROR(WalkJson(json, [&](const JsonValue& value) {
    if (value.path.size() != 2 || value.path[0] != "weight_map") return absl::OkStatus();
    const std::string& name = value.path[1];
    if (!StaysInFolder(value.text)) {
      return TensorError(name, absl::StrCat("its shard ", QuoteFileText(value.text),
                                            " is not a path inside the index's folder"));
    }
    if (!names.insert(name).second) return TensorError(name, "it is listed twice");
    shards[std::string(value.text)].push_back(name);
    return absl::OkStatus();
  }));
  if (shards.empty()) return absl::InvalidArgumentError("no tensor is listed under 'weight_map'");
  return shards;
}

absl::StatusOr<std::string> MakeSafetensorsHeader(std::span<const FileTensor* const> tensors) {
  std::set<std::string> names;
  std::string json = "{";
  int64_t offset = 0;
  for (const FileTensor* entry : tensors) {
    const auto& [name, tensor, overflows] = *entry;
    if (name == kMetadataKey) return TensorError(name, "the format reserves this name");
    if (!names.insert(name).second) return TensorError(name, "it is listed twice");
    const absl::StatusOr<std::string> key = JsonString(name);
    if (!key.ok()) return TensorError(name, key.status().message());
    absl::StrAppend(&json, names.size() > 1 ? "," : "", *key, R"(:{"dtype":")",
                    StoredTypeOf(tensor.dtype()).safetensors_name, R"(","shape":[)",
                    absl::StrJoin(tensor.shape(), ","), R"(],"data_offsets":[)", offset, ",",
                    offset + tensor.bytes(), "]}");
    offset += tensor.bytes();
  }
  json += '}';
  json.append((kLengthBytes - json.size() % kLengthBytes) % kLengthBytes, ' ');
  const uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + json;
}

}  // namespace halfpipe
