// A data directory's tensors as strings of bytes, and changes to them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "server/durable/data_directory.h"
#include "server/durable/new_pieces.h"

namespace halfpipe::durable {

using Contents = std::map<std::string, std::string>;

inline std::string Noise(int64_t bytes, uint64_t seed) {
  std::mt19937_64 random(seed);
  // A prime length, so that no two blocks of the noise are alike.
  std::string noise(4099, '\0');
  for (char& byte : noise) byte = static_cast<char>(random());
  while (std::ssize(noise) < bytes) noise += noise;
  noise.resize(bytes);
  return noise;
}

inline HostBytes MemoryOf(std::string bytes) {
  const auto owner = std::make_shared<std::string>(std::move(bytes));
  return {{owner, reinterpret_cast<std::byte*>(owner->data())}};
}

// Reads a directory that has just been locked. `storages` gets each tensor's storage.
inline absl::StatusOr<Contents> ReadContents(DataDirectory& directory,
                                             std::map<std::string, int64_t>* storages = nullptr) {
  HP_ASSIGN_OR_RETURN(const std::vector<DataDirectory::Stored> list, directory.List());
  Contents contents;
  for (const DataDirectory::Stored& stored : list) {
    std::string bytes(stored.bytes, '\0');
    for (int64_t offset = 0; offset < stored.bytes; offset += kChunkBytes) {
      const auto chunk =
          std::span(bytes).subspan(offset, std::min(kChunkBytes, stored.bytes - offset));
      HP_RETURN_IF_ERROR(
          directory.ReadChunk(stored.storage, offset / kChunkBytes, std::as_writable_bytes(chunk)));
    }
    for (const NamedType& tensor : stored.tensors) {
      contents[tensor.name] = bytes.substr(0, tensor.type.bytes());
      if (storages != nullptr) (*storages)[tensor.name] = stored.storage;
    }
  }
  return contents;
}

inline absl::StatusOr<Contents> ReadContents(const std::string& path) {
  HP_ASSIGN_OR_RETURN(const auto directory, DataDirectory::Lock(path));
  return ReadContents(*directory);
}

// A change to u8 tensors, and what it should make of them.
class Edit {
 public:
  Edit(DataDirectory& directory, Contents before)
      : directory_(directory), after_(std::move(before)) {}

  // It writes only what the key's storage lacks.
  Edit& Put(const std::string& name, const std::string& bytes, DataDirectory::Key key = nullptr) {
    change_.writes.push_back(
        {key,
         PiecesOfRun(MemoryOf(bytes), directory_.BytesOf(key), std::ssize(bytes)),
         {{name, {DType::kU8, {std::ssize(bytes)}}}}});
    after_[name] = bytes;
    return *this;
  }

  Edit& Append(const std::string& from, const std::string& tail, const std::string& to,
               DataDirectory::Key key) {
    return Put(to, after_.at(from) + tail, key);
  }

  Edit& Scatter(const std::string& name, const std::vector<int64_t>& ids, const std::string& rows,
                DataDirectory::Key key) {
    Put(name, after_.at(name), key);
    const int64_t row_bytes = std::ssize(rows) / std::ssize(ids);
    const ChangedRows changes{
        std::ssize(ids), row_bytes,
        MemoryOf({reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(int64_t)}),
        MemoryOf(rows)};
    for (const NewPiece& piece : PiecesOfRows(changes))
      change_.writes.back().pieces.push_back(piece);
    for (int64_t row = 0; row < changes.count; ++row) {
      after_[name].replace(ids[row] * row_bytes, row_bytes, rows, row * row_bytes, row_bytes);
    }
    return *this;
  }

  Edit& Erase(const std::string& name) {
    change_.erased.push_back(name);
    after_.erase(name);
    return *this;
  }

  const Contents& after() const { return after_; }

  absl::Status Commit() {
    DataDirectory::Change change = std::move(change_);
    for (DataDirectory::Write& write : change.writes) {
      for (NewPiece& piece : write.pieces) {
        if (!piece.needs_file()) continue;
        HP_ASSIGN_OR_RETURN(piece.file, directory_.WriteFile(piece));
      }
    }
    const DataDirectory::Change* const pointer = &change;
    return directory_.Commit({&pointer, 1});
  }

 private:
  DataDirectory& directory_;
  Contents after_;
  DataDirectory::Change change_;
};

inline absl::Status TidyFully(DataDirectory& directory) {
  while (true) {
    HP_ASSIGN_OR_RETURN(const bool has_more, directory.Tidy());
    if (!has_more) return absl::OkStatus();
  }
}

}  // namespace halfpipe::durable
