// What a computed call is about to store.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <variant>
#include <vector>

#include "server/schedule/tasks.h"
#include "server/store/patch.h"
#include "server/store/tensor_store.h"

namespace halfpipe {

// Writes whose tensors may be appends or patches that are not copied yet. Until Finish(), no
// version that anyone can see changes, and dropping them undoes them. Not thread-safe.
class PendingWrites {
 public:
  using Source = std::variant<ChargedTensor, Append, Patch>;

  // Returns the index of the source.
  size_t AddSource(Source source);
  // The write will store all of a source, as a tensor of `type`.
  void AddWrite(TensorStore::Write write, size_t source, TensorType type);

  // Each of these may still be forked.
  std::vector<Patch*> PatchesInPlace();

  int64_t bytes_left() const;
  void CopySome(int64_t most_bytes);
  // Once nothing is left. The patches in place are then what is left, to be written if and when
  // the store has taken the result.
  std::vector<TensorStore::Write> Finish();

 private:
  struct Entry {
    TensorStore::Write write;
    size_t source = 0;
    TensorType type;
  };

  int64_t BytesLeftIn(const Source& source) const;

  std::vector<Source> sources_;
  std::vector<Entry> entries_;
  bool is_finished_ = false;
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
