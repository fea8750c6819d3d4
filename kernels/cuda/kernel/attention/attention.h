// Flash attention on tensor cores. A block keeps a tile of queries in shared memory, and streams
// blocks of keys and values past it. Scores and weights never leave the registers.
#pragma once

#include "kernels/cuda/kernel/attention/softmax.h"
#include "kernels/cuda/kernel/epilogue.h"

namespace halfpipe::kernel::flash {

// The warps form a grid, and each takes `kWarpRows` queries and `kWarpKeys` of a block's keys.
// Shared memory holds `kStages` blocks of keys and values.
template <int kRowWarpsT, int kKeyWarpsT, int kWarpRowsT, int kWarpKeysT, int kStagesT,
          int kResidentBlocksT>
struct Tiling {
  static constexpr int kRowWarps = kRowWarpsT;
  static constexpr int kKeyWarps = kKeyWarpsT;
  static constexpr int kWarpRows = kWarpRowsT;
  static constexpr int kWarpKeys = kWarpKeysT;
  static constexpr int kStages = kStagesT;
  static constexpr int kResidentBlocks = kResidentBlocksT;
};

struct NoMask {
  static constexpr bool kExists = false;

  template <typename Scores>
  struct Elements {
    template <typename BlockShare>
    HP_DEVICE void Read(const Arguments&, const BlockShare&, int /*row*/, int /*key*/) {}
    HP_DEVICE void Apply(Scores&, float /*prescale*/) const {}
  };
};

template <typename Type>
inline constexpr bool kIsBool = false;
template <>
inline constexpr bool kIsBool<Bool> = true;

// Without `kPerRow`, all the rows of a batch have the same mask.
template <typename Type, bool kPerRow>
struct Mask {
  static constexpr bool kExists = true;

  // The elements for one lane's scores. They are read before the scores are computed, which hides
  // their latency.
  template <typename Scores>
  class Elements {
   public:
    // The scores start at the tile's row `row`, and at position `key`.
    template <typename BlockShare>
    HP_DEVICE void Read(const Arguments& arguments, const BlockShare& share, int row, int key) {
      const int first = key + Scores::ColumnOf(0);
      HP_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Word address = (kPerRow ? share.AddressOf(arguments.mask, row + Scores::RowOf(i))
                                      : share.AddressOf(arguments.mask)) +
                             first * kSize<Type>;
        HP_UNROLL
        for (int j = 0; j < Scores::kLaneColumns; ++j) {
          const int step = Scores::ColumnOf(j) - Scores::ColumnOf(0);
          bits_[i][j] = step < arguments.key_count - first
                            ? Global<typename Type::Stored>(address + step * kSize<Type>)
                            : 0;
        }
      }
    }

    HP_DEVICE void Apply(Scores& scores, float prescale) const {
      HP_UNROLL
      for (int i = 0; i < Scores::kLaneRows; ++i) {
        HP_UNROLL
        for (int j = 0; j < Scores::kLaneColumns; ++j) {
          const typename Type::Stored bits = bits_[kPerRow ? i : 0][j];
          if constexpr (kIsBool<Type>) {
            scores(i, j) = bits != 0 ? scores(i, j) * prescale : Hidden();
          } else {
            scores(i, j) = fmaf(scores(i, j), prescale, Type::Widen(bits));
          }
        }
      }
    }

   private:
    static constexpr int kRows = kPerRow ? Scores::kLaneRows : 1;
    typename Type::Stored bits_[kRows][Scores::kLaneColumns];
  };
};

// Whether this is the last of `count` blocks to get here with this counter, which is then zero
// again. That block sees all that the others wrote before. `flag` is scratch.
HP_DEVICE bool ArrivesLast(Word counter, unsigned count, SharedAddress flag) {
  SyncBlock();
  if (Thread() == 0) {
    unsigned earlier;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(count - 1)
                 : "memory");
    Shared<unsigned>(flag) = earlier;
  }
  SyncBlock();
  return Shared<unsigned>(flag) == count - 1;
}

// `kDepth` and `kWidth` are the features of keys and of values, rounded up to multiples of 16.
template <typename Type, int kDepth, int kWidth, typename AnyMask, typename Tiles>
class Attention : public Tiles {
 public:
  using Arguments = flash::Arguments;
  static constexpr int kThreads = Tiles::kRowWarps * Tiles::kKeyWarps * kWarpThreads;

  template <typename Epilogue>
  static HP_DEVICE void Run(const Arguments& arguments, const Epilogue& epilogue) {
    const Share<Epilogue::kRank - 1, kRows> share(arguments);
    if (share.first_key >= share.end_key) return;
    Softmax softmax(arguments.exponent_scale);
    Attend(arguments, share, softmax);
    // The summaries take the place of the tiles.
    SyncBlock();
    softmax.Store(DynamicShared() + (KeyWarp() * kRows + WarpRow()) * kSummaryBytes);
    SyncBlock();
    Finish(arguments, share, epilogue);
  }

 private:
  using Tiles::kKeyWarps;
  using Tiles::kStages;
  using Tiles::kWarpKeys;
  using Tiles::kWarpRows;
  static constexpr int kRows = Tiles::kRowWarps * kWarpRows;
  static constexpr int kKeys = kKeyWarps * kWarpKeys;

  using QueryTile = Tile<kRows, kDepth, kThreads>;
  using KeyTile = Tile<kKeys, kDepth, kThreads>;
  using ValueTile = Tile<kKeys, kWidth, kThreads>;
  using Softmax = WarpSoftmax<Type, kWarpRows, kWarpKeys, kWidth>;
  using Scores = typename Softmax::Scores;
  static constexpr int kSummaryBytes = Softmax::kSummaryBytes;

  static HP_DEVICE int Warp() { return Thread() / kWarpThreads; }
  static HP_DEVICE int KeyWarp() { return Warp() % kKeyWarps; }
  static HP_DEVICE int WarpRow() {
    return Tiles::kRowWarps == 1 ? 0 : Warp() / kKeyWarps * kWarpRows;
  }
  static HP_DEVICE int WarpKey() { return KeyWarp() * kWarpKeys; }

  static HP_DEVICE int KeysOffset(int stage) {
    return QueryTile::kBytes + stage * (KeyTile::kBytes + ValueTile::kBytes);
  }
  static HP_DEVICE int ValuesOffset(int stage) { return KeysOffset(stage) + KeyTile::kBytes; }

  template <typename BlockShare>
  static HP_DEVICE void Attend(const Arguments& arguments, const BlockShare& share,
                               Softmax& softmax) {
    const SharedAddress target = Pinned(
        QueryTile::AddressOf(DynamicShared(), QueryTile::RowToCopy(0), QueryTile::ChunkToCopy()));
    const bool last_panel = QueryTile::CopiesLastPanel(arguments.keys.features);
    HP_UNROLL
    for (int pass = 0; pass < QueryTile::kPasses; ++pass) {
      const Word row = share.AddressOf(arguments.queries, QueryTile::RowToCopy(pass));
      QueryTile::Copy(target, pass, row + QueryTile::ChunkToCopy() * kChunkBytes, last_panel);
    }

    SpanReader<KeyTile, kKeys> keys(arguments.keys);
    SpanReader<ValueTile, kKeys> values(arguments.values);
    // Each call is one group of copies, even if it is empty.
    const auto copy = [&](int stage, int first, bool with_keys, bool with_values) {
      if (first < share.end_key) {
        if (with_keys) keys.Copy(target + KeysOffset(stage), first, share);
        if (with_values) values.Copy(target + ValuesOffset(stage), first, share);
      }
      CommitCopies();
    };
    // With a single stage, a block's values arrive while its scores are computed, and the next keys
    // while the values are weighted. That takes a second barrier.
    constexpr bool kAlternates = kStages == 1;
    constexpr int kAhead = kAlternates ? 1 : kStages - 1;
    HP_NO_UNROLL
    for (int stage = 0; stage < kAhead; ++stage) {
      copy(stage, share.first_key + stage * kKeys, true, !kAlternates);
    }

    const float prescale = AnyMask::kExists ? 1 : arguments.prescale;
    // The scores of this many keys need no ScaleAndHide().
    const int plain_keys = prescale == 1 ? share.LastKeyOf(0) + 1 : 0;
    // The rows that this lane gives to ldmatrix.
    const auto lane_at = [](int row, int chunk) {
      return Pinned(QueryTile::AddressOf(DynamicShared(), row, chunk));
    };
    const SharedAddress query_lane = lane_at(WarpRow() + Lane() % 16, Lane() / 16);
    const SharedAddress key_lane =
        lane_at(WarpKey() + Lane() / 16 * 8 + Lane() % 8, Lane() / 8 % 2);
    const SharedAddress value_lane = lane_at(WarpKey() + Lane() % 16, Lane() / 16);
    HP_NO_UNROLL
    for (int first = share.first_key, stage = 0; first < share.end_key; first += kKeys) {
      AwaitCopies<kAhead - 1>();
      SyncBlock();
      const int freed = stage == 0 ? kStages - 1 : stage - 1;
      copy(freed, first + (kStages - 1) * kKeys, !kAlternates, true);
      typename AnyMask::template Elements<Scores> mask;
      mask.Read(arguments, share, WarpRow(), first + WarpKey());
      Scores scores = DotProducts(query_lane, key_lane + KeysOffset(stage));
      mask.Apply(scores, arguments.prescale);
      const bool keeps_reference = softmax.KeepsReference(scores);
      if constexpr (kAlternates) {
        AwaitCopies<0>();
        SyncBlock();
        copy(0, first + kKeys, true, false);
      }
      const bool is_plain = first + kKeys <= plain_keys;
      if (__builtin_expect(!is_plain || !keeps_reference, false)) {
        if (!is_plain) ScaleAndHide(scores, share, first + WarpKey(), prescale);
        softmax.MoveReference(scores);
      }
      softmax.template Accumulate<ValueTile>(scores, value_lane + ValuesOffset(stage));
      stage = stage == kStages - 1 ? 0 : stage + 1;
    }
  }

  static HP_DEVICE Scores DotProducts(SharedAddress query_lane, SharedAddress key_lane) {
    Scores scores;
    HP_UNROLL
    for (int feature = 0; feature < kDepth; feature += 16) {
      unsigned queries[kWarpRows / 16][4];
      HP_UNROLL
      for (int m = 0; m < kWarpRows / 16; ++m) {
        QueryTile::template Load<false>(queries[m], query_lane, m * 16, feature);
      }
      HP_UNROLL
      for (int key = 0; key < kWarpKeys; key += 16) {
        unsigned keys[4];
        KeyTile::template Load<false>(keys, key_lane, key, feature);
        HP_UNROLL
        for (int m = 0; m < kWarpRows / 16; ++m) {
          MultiplyAdd<Type>(scores.tiles[m][key / 8], queries[m], keys[0], keys[1]);
          MultiplyAdd<Type>(scores.tiles[m][key / 8 + 1], queries[m], keys[2], keys[3]);
        }
      }
    }
    return scores;
  }

  // Hides the keys after each row's last, which may be the last of all.
  template <typename BlockShare>
  static HP_DEVICE void ScaleAndHide(Scores& scores, const BlockShare& share, int key,
                                     float scale) {
    HP_UNROLL
    for (int i = 0; i < Scores::kLaneRows; ++i) {
      const int last = share.LastKeyOf(WarpRow() + Scores::RowOf(i)) - key - Scores::ColumnOf(0);
      HP_UNROLL
      for (int j = 0; j < Scores::kLaneColumns; ++j) {
        const int step = Scores::ColumnOf(j) - Scores::ColumnOf(0);
        scores(i, j) = step <= last ? scores(i, j) * scale : Hidden();
      }
    }
  }

  // Calls visit(row, column) for this thread's groups of the tile's results.
  template <typename Visitor>
  static HP_DEVICE void ForEachGroup(const Arguments& arguments, int rows, const Visitor& visit) {
    constexpr unsigned kGroups = kWidth / kGroup;
    HP_NO_UNROLL
    for (unsigned item = Thread(); item < rows * kGroups; item += kThreads) {
      const int column = item % kGroups * kGroup;
      if (column < arguments.values.features) visit(item / kGroups, column);
    }
  }

  // Merges the summaries of the warps that shared a row's keys.
  static HP_DEVICE Summary SummaryOfBlock(int row, int column, float exponent_scale) {
    const auto load = [&](int key_warp) {
      const SharedAddress summary = DynamicShared() + (key_warp * kRows + row) * kSummaryBytes;
      return Summary{Shared<Summary::Sums>(summary + column * sizeof(float)),
                     Shared<Summary::Weights>(summary + kWidth * sizeof(float))};
    };
    if constexpr (kKeyWarps == 1) {
      return load(0);
    } else {
      return Merge<kKeyWarps>(kKeyWarps, exponent_scale, load);
    }
  }

  // Runs the epilogue. If several blocks share the tile's keys, the last to finish does that. It
  // merges their summaries in the order of the keys, so it does not matter which block that is.
  template <typename BlockShare, typename Epilogue>
  static HP_DEVICE void Finish(const Arguments& arguments, const BlockShare& share,
                               const Epilogue& epilogue) {
    constexpr int kLoadsInFlight = 8;
    const auto summary_at = [&](int split, int row) {
      const Word block = Word{share.tile} * arguments.splits.value + split;
      return arguments.summaries + (block * kRows + row) * kSummaryBytes;
    };

    int splits = 1;
    if (share.keys_seen > arguments.split_keys) {
      splits = (share.keys_seen - 1) / arguments.split_keys + 1;
      ForEachGroup(arguments, share.rows, [&](int row, int column) {
        const Summary summary = SummaryOfBlock(row, column, arguments.exponent_scale);
        const Word target = summary_at(share.split, row);
        Global<Summary::Sums>(target + column * sizeof(float)) = summary.sums;
        if (column == 0)
          Global<Summary::Weights>(target + kWidth * sizeof(float)) = summary.weights;
      });
      const Word counter = arguments.counters + share.tile * sizeof(unsigned);
      if (!ArrivesLast(counter, splits, DynamicShared())) return;
    }
    ForEachGroup(arguments, share.rows, [&](int row, int column) {
      const auto load = [&](int split) {
        const Word summary = summary_at(split, row);
        return Summary{Global<Summary::Sums>(summary + column * sizeof(float)),
                       Global<Summary::Weights>(summary + kWidth * sizeof(float))};
      };
      const Summary summary = splits == 1
                                  ? SummaryOfBlock(row, column, arguments.exponent_scale)
                                  : Merge<kLoadsInFlight>(splits, arguments.exponent_scale, load);
      epilogue(share.SpotOf(row, column), summary.Normalized());
    });
  }
};

}  // namespace halfpipe::kernel::flash
