// What the host passes to kernels. Both sides compile this file, and NVRTC has no standard library.
#pragma once

namespace halfpipe::kernel {

// A size, a stride, a device address or the bits of a constant.
using Word = long long;

inline constexpr int kBlockShift = 8;
inline constexpr int kBlockThreads = 1 << kBlockShift;
inline constexpr int kWarpThreads = 32;
// A group is this many neighbouring elements, which one thread handles together: 16 bytes of f16.
inline constexpr int kGroup = 8;

// A row's team has a member for every two groups, up to a whole block. So up to this length, a
// thread has no more than two.
inline constexpr int kHeldGroups = 2;
inline constexpr int kLongestHeldRow = kHeldGroups * kGroup * kBlockThreads;

// In a column reduction, one thread stands for up to this many members of a team.
inline constexpr int kMostColumnTurns = 4;

// The first gathered index that was found outside its table.
struct Fault {
  unsigned found;
  Word index;
  Word limit;
};

// A tile of a transposing map has 2^kTileShift elements. In shared memory it takes their bytes and
// kTilePaddingBytes.
inline constexpr int kTileShift = 12;
inline constexpr int kTilePaddingBytes = 1024;

// How a launch spreads over threads. A shift is the base-2 logarithm of a count.
struct Header {
  Word items = 0;  // the number of groups in a map, or of rows in a reduction
  Word fault = 0;
  Word row_length = 0;
  // A long row is cut into segments, which go to different thread blocks. Each pass over a row that
  // several blocks share is a separate launch, and they leave their results at `partials` for the
  // launches that follow.
  Word segment_length = 0;
  Word partials = 0;
  int segments = 0;
  int pass = 0;
  int team_shift = 0;  // the members among which a segment is dealt out
  int row_blocks = 0;  // the blocks that it takes to cover every row once
  // For a kernel that crosses the last axis: the extent of a block's work along the cross axis.
  int cross_shift = 0;
  int turns = 0;  // the members that one thread stands for, in a column reduction
};

// The words are the sizes of the axes, then those of each instruction in turn:
//   constant      its bits
//   iota          the first position, a stride for each axis
//   load, store   the first element's address, a stride for each axis
//   gather        as a load, then the stride and the length of the gathered axis; also contains
//   concat        as an iota, for the coordinate along the concatenated axis. Then, for each part
//                 in order, the end of its window, the number of its type, and the words of a load.
//   lookup        the table's address
template <int kWords>
struct Arguments {
  Header header;
  Word words[kWords];
};

inline constexpr int kMaxParameterBytes = 4096;
// Longer lists are read from device memory.
inline constexpr int kMaxInlineWords = (kMaxParameterBytes - sizeof(Header)) / sizeof(Word);
struct SpilledArguments {
  Header header;
  const Word* words;
};

// What a kernel takes that runs a tape as its epilogue. Its size is a multiple of
// kFusedAlignment, which is what a tensor map in `own` needs.
inline constexpr int kFusedAlignment = 128;
template <typename Own, int kWords>
struct alignas(kFusedAlignment) FusedArguments {
  Own own;
  Arguments<kWords> tape;
};
// One launch may run several steps that differ only in their arguments.
template <typename Own, int kWords, int kSiblings>
struct SiblingArguments {
  FusedArguments<Own, kWords> of[kSiblings];
};

}  // namespace halfpipe::kernel
