// The queries and keys of one block of flash attention, and their way into shared memory.
#pragma once

#include "kernels/cuda/kernel/attention/abi.h"
#include "kernels/cuda/kernel/tensor_core.h"

namespace halfpipe::kernel::flash {

// Unsigned, so that dividing by a power of two is one instruction.
HP_DEVICE unsigned Thread() { return ThreadInBlock(); }
HP_DEVICE int Lane() { return Thread() % kWarpThreads; }

// Returns `value` through a shuffle, which the compiler cannot repeat. Otherwise it computes an
// address again in every iteration, and spills the pieces that it needs for that.
HP_DEVICE unsigned Pinned(unsigned value) { return Exchange(value, 0); }

HP_DEVICE unsigned Quotient(unsigned n, const Divisor& divisor) {
  return (n + __umulhi(n, divisor.multiplier)) >> divisor.shift;
}

// Divides `n`, and returns the remainder.
HP_DEVICE int TakeDigit(unsigned& n, const Divisor& divisor) {
  const unsigned whole = n;
  n = Quotient(n, divisor);
  return whole - n * divisor.value;
}

// This block's share of the work: a tile of `kRows` rows, and a range of its keys. `kAxes` counts
// the axes of queries.
template <int kAxes, int kRows>
class Share {
 public:
  HP_DEVICE explicit Share(const Arguments& arguments) : arguments_(arguments) {
    unsigned rest = BlockInGrid();
    split = TakeDigit(rest, arguments.splits);
    tile = rest;
    const int batch_in_section = TakeDigit(rest, arguments.section_batches);
    // Causality leaves the last tiles the most keys, so they start first.
    first_row = (arguments.tiles.value - 1 - TakeDigit(rest, arguments.tiles)) * kRows;
    const int batch =
        rest * arguments.section_batches.value + batch_in_section - arguments.missing_batches;
    rest = batch;
    HP_UNROLL
    for (int axis = kAxes - 1; axis > 0; --axis) {
      batch_[axis] = TakeDigit(rest, arguments.batch_sizes[axis]);
    }
    batch_[0] = rest;

    rows = min(kRows, arguments.rows - first_row);
    // Even a tile that sees no key takes one, so that it needs no path of its own.
    keys_seen = max(LastKeyOf(kRows - 1) + 1, 1);
    first_key = split * arguments.split_keys;
    end_key = batch < 0 ? 0 : min(first_key + arguments.split_keys, keys_seen);
  }

  // In the methods below, a row beyond the tile's last stands for that one.

  HP_DEVICE int LastKeyOf(int row) const {
    const int position = Quotient(InBatch(row), arguments_.heads);
    return arguments_.last_key + position * arguments_.last_key_step;
  }

  HP_DEVICE Spot<kAxes + 1, kGroup> SpotOf(int row, int column) const {
    Spot<kAxes + 1, kGroup> at;
    unsigned position = InBatch(row);
    const int head = TakeDigit(position, arguments_.heads);
    HP_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      at.index[axis] = batch_[axis] + (axis == kAxes - 1 ? position : axis == kAxes - 2 ? head : 0);
    }
    at.index[kAxes] = column;
    at.count = kGroup;
    return at;
  }

  HP_DEVICE Word AddressOf(const Addresses& addresses, int row) const {
    const Spot<kAxes + 1, kGroup> at = SpotOf(row, 0);
    Word address = addresses.origin;
    HP_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) address += at.index[axis] * addresses.strides[axis];
    return address;
  }

  // For what all the rows share.
  HP_DEVICE Word AddressOf(const Addresses& addresses) const {
    Word address = addresses.origin;
    HP_UNROLL
    for (int axis = 0; axis < kAxes; ++axis) address += batch_[axis] * addresses.strides[axis];
    return address;
  }

  int tile;  // among those of all batches
  int split;
  int first_row;
  int rows;
  int keys_seen;  // by the tile, over all its splits
  int first_key;
  int end_key;  // at most first_key for a block that has nothing to do

 private:
  HP_DEVICE unsigned InBatch(int row) const { return first_row + min(row, rows - 1); }

  const Arguments& arguments_;
  unsigned batch_[kAxes];
};

// A matrix of 16-bit elements in shared memory, as panels whose rows have 128 bytes. Chunk c of row
// r lies at place c XOR r % 8 in that row, so that neither copies nor ldmatrix have bank conflicts.
template <int kRows, int kFeatures, int kThreads>
struct Tile {
  static constexpr int kRowChunks = kPanelFeatures / kGroup;
  static constexpr int kRowBytes = kRowChunks * kChunkBytes;
  static constexpr int kPanels = (kFeatures + kPanelFeatures - 1) / kPanelFeatures;
  static constexpr int kBytes = kPanels * kRows * kRowBytes;
  // A thread copies one chunk of each panel, in rows that are kRowStep apart.
  static constexpr int kRowStep = kThreads / kRowChunks;
  static constexpr int kPasses = kRows / kRowStep;
  static_assert(kRowStep % 8 == 0 && kRows % kRowStep == 0);

  static HP_DEVICE int RowToCopy(int pass) { return Thread() / kRowChunks + pass * kRowStep; }
  static HP_DEVICE int ChunkToCopy() { return Thread() % kRowChunks; }

  // For a chunk of the first panel.
  static HP_DEVICE SharedAddress AddressOf(SharedAddress tile, int row, int chunk) {
    return tile + row * kRowBytes + (chunk ^ row % 8) * kChunkBytes;
  }

  // Only the last panel can reach beyond `features`.
  static HP_DEVICE bool CopiesLastPanel(int features) {
    return Pinned(ChunkToCopy()) * kGroup + (kPanels - 1) * kPanelFeatures < features;
  }

  // Starts to copy this thread's chunks of RowToCopy(pass), of which `source` addresses the first.
  // `target` is the AddressOf() its chunk of pass 0. Without `last_panel`, that panel gets zeros.
  static HP_DEVICE void Copy(SharedAddress target, int pass, Word source, bool last_panel) {
    HP_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      CopyAsync(target + OffsetOf(pass, panel), source + panel * kRowBytes,
                panel < kPanels - 1 || last_panel ? kChunkBytes : 0);
    }
  }

  static HP_DEVICE void Clear(SharedAddress target, int pass) {
    using Chunk = Packet<F16, kGroup>;
    HP_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      Shared<Chunk>(target + OffsetOf(pass, panel)) = {};
    }
  }

  // Loads the 16 x 16 elements that lie `row` rows and `feature` features, both multiples of 16,
  // beyond those that the lanes address with `lane`, an AddressOf() their first two chunks.
  template <bool kTransposed>
  static HP_DEVICE void Load(unsigned (&pairs)[4], SharedAddress lane, int row, int feature) {
    const int chunk = feature % kPanelFeatures / kGroup;
    const int rows_before = feature / kPanelFeatures * kRows + row;
    LoadMatrices<kTransposed>(pairs, (lane ^ chunk * kChunkBytes) + rows_before * kRowBytes);
  }

 private:
  static HP_DEVICE int OffsetOf(int pass, int panel) {
    return (panel * kRows + pass * kRowStep) * kRowBytes;
  }
};

// Copies consecutive blocks of keys, or of values, to tiles of `kKeys` rows. Blocks are fixed by
// position, so where the spans are cut changes no result.
template <typename KeyTile, int kKeys>
class SpanReader {
 public:
  HP_DEVICE explicit SpanReader(const Spans& spans)
      : spans_(spans), last_panel_(KeyTile::CopiesLastPanel(spans.features)) {}

  // Starts to copy the block at position `first`. Rows after the last span become zeros. `target`
  // is as for Tile::Copy().
  template <typename BlockShare>
  HP_DEVICE void Copy(SharedAddress target, int first, const BlockShare& share) {
    if (__builtin_expect(first + kKeys > span_end_, false)) {
      CopyAcrossSpans(target, first, share);
    } else {
      HP_UNROLL
      for (int pass = 0; pass < KeyTile::kPasses; ++pass) CopyPass(target, pass);
    }
    source_ += Word{stride_} * kKeys;
  }

 private:
  HP_DEVICE void CopyPass(SharedAddress target, int pass) const {
    KeyTile::Copy(target, pass, source_ + Word{stride_} * (pass * KeyTile::kRowStep), last_panel_);
  }

  // Leaves the members set for the last span that the block reaches.
  template <typename BlockShare>
  HP_DEVICE void CopyAcrossSpans(SharedAddress target, int first, const BlockShare& share) {
    const int position = first + KeyTile::RowToCopy(0);
    span_end_ = 0;
    HP_NO_UNROLL
    for (int index = 0; index < spans_.count && span_end_ < first + kKeys; ++index) {
      const Span& span = spans_.spans[index];
      const int begin = span_end_;
      span_end_ = span.end;
      if (span_end_ <= first) continue;
      stride_ = span.position_stride;
      source_ = share.AddressOf(span.first) + Word{stride_} * (position - begin) +
                KeyTile::ChunkToCopy() * kChunkBytes;
      HP_UNROLL
      for (int pass = 0; pass < KeyTile::kPasses; ++pass) {
        const int own = position + pass * KeyTile::kRowStep;
        if (own >= begin && own < span_end_) CopyPass(target, pass);
      }
    }
    HP_UNROLL
    for (int pass = 0; pass < KeyTile::kPasses; ++pass) {
      if (position + pass * KeyTile::kRowStep >= span_end_) KeyTile::Clear(target, pass);
    }
  }

  const Spans& spans_;
  const bool last_panel_;
  Word source_ = 0;  // this thread's first chunk of the next block, if that is within the span
  int stride_ = 0;
  int span_end_ = 0;
};

}  // namespace halfpipe::kernel::flash
