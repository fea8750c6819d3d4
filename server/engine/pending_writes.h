// What a computed call is about to store.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <variant>
#include <vector>

#include "server/schedule/tasks.h"
#include "server/store/tensor_store.h"

namespace halfpipe {

// Writes whose tensors may be appends that are not copied yet. Dropping them undoes those. Not
// thread-safe.
class PendingWrites {
 public:
  using Source = std::variant<ChargedTensor, Append>;

  // Returns the index of the source.
  size_t AddSource(Source source);
  // The write will store all of a source, as a tensor of `type`.
  void AddWrite(TensorStore::Write write, size_t source, TensorType type);

  int64_t bytes_left() const { return bytes_left_; }
  void CopySome(int64_t most_bytes);
  // Once nothing is left.
  std::vector<TensorStore::Write> Finish() &&;

 private:
  struct Entry {
    TensorStore::Write write;
    size_t source = 0;
    TensorType type;
  };

  std::vector<Source> sources_;
  std::vector<Entry> entries_;
  size_t next_source_ = 0;  // those before it have nothing left
  int64_t bytes_left_ = 0;
};

// Does the copying of writes that outlive it, a tile at a time.
class CopyTask final : public SerialTask {
 public:
  // Any thread may copy this much without holding up its other work.
  static constexpr int64_t kTileBytes = 256 * kKiB;

  CopyTask(PendingWrites& writes, Finished finished)
      : SerialTask(std::move(finished)), writes_(writes) {}

  double seconds() const;
  TileResult RunTile(int worker) override;

 private:
  PendingWrites& writes_;
};

}  // namespace halfpipe
