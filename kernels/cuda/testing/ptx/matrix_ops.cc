// The tensor cores' instructions on f16 and bf16: ldmatrix, stmatrix, mma and wgmma.
//
// All of them cut matrices into tiles of 8 x 8. A register holds one tile of 16-bit elements, and
// two registers hold one of f32: lane l has columns 2 (l % 4) and 2 (l % 4) + 1 of row l / 4.
#include <cstring>

#include "halfpipe/half.h"
#include "kernels/cuda/testing/ptx/lanewise.h"
#include "kernels/cuda/testing/ptx/tokens.h"

namespace halfpipe::cuda::ptx {
namespace {

using Kind = Instruction::Kind;

constexpr int kTile = 8;
constexpr int kRowBytes = kTile * sizeof(uint16_t);
// One warp multiplies [kRows, kDepth] by [kDepth, columns].
constexpr int kRows = 16;
constexpr int kDepth = 16;
constexpr int kWarpgroupWarps = 4;
constexpr int kMaxColumns = 256;

// The bits of an instruction's `mode`.
enum Flag : uint8_t { kBfloat = 1, kTransposesA = 2, kTransposesB = 4, kNegates = 8 };

int RowOf(int lane) { return lane / 4; }
int ColumnOf(int lane) { return lane % 4 * 2; }

void RequireWholeWarp(Mask lanes) {
  if (lanes != kAllLanes) Fail("a matrix instruction in a warp that lacks some lanes");
}

// The f32 value of every 16-bit pattern.
const float* ValuesOf(const Instruction& instruction) {
  constexpr int kPatterns = 1 << 16;
  static const float* const values = [] {
    auto* table = new float[size_t{2} * kPatterns];
    for (int bits = 0; bits < kPatterns; ++bits) {
      table[bits] = static_cast<float>(Half::FromBits(bits));
      table[kPatterns + bits] = static_cast<float>(BFloat16::FromBits(bits));
    }
    return table;
  }();
  return values + ((instruction.mode & kBfloat) != 0 ? kPatterns : 0);
}

// The slots are the address of a row, then one register for each tile. Lanes 8i to 8i + 7 give the
// rows of tile i. `mode` is whether to transpose.
template <bool kStores>
bool TransferTiles(Warp& warp, const Instruction& instruction, Mask lanes) {
  RequireWholeWarp(lanes);
  const int rows = instruction.count * kTile;
  Register addresses;
  std::array<std::byte*, kLanes> memory;
  for (int row = 0; row < rows; ++row) {
    addresses[row] = warp[instruction.slots[0]][row] + instruction.offset;
    if (Resolve(instruction.space, addresses[row]) != Space::kShared)
      Fail("a row that is not shared");
    memory[row] = warp.Locate(Space::kShared, addresses[row], kRowBytes, row, kStores);
    warp.block->shared.Record(
        warp.AccessBy(0, kStores ? Access::kStore : Access::kLoad, instruction), warp.clock,
        addresses[row], kRowBytes);
  }
  (kStores ? warp.block->conflicts.stores : warp.block->conflicts.ldmatrix) +=
      CountBankConflicts(addresses, kAllLanes >> (kLanes - rows), kRowBytes);

  for (int tile = 0; tile < instruction.count; ++tile) {
    Register& pairs = warp[instruction.slots[1 + tile]];
    for (int lane = 0; lane < kLanes; ++lane) {
      auto pair = std::bit_cast<std::array<uint16_t, 2>>(static_cast<uint32_t>(pairs[lane]));
      for (int i = 0; i < 2; ++i) {
        int row = RowOf(lane);
        int column = ColumnOf(lane) + i;
        if (instruction.mode != 0) std::swap(row, column);
        std::byte* element = memory[tile * kTile + row] + column * sizeof(uint16_t);
        if (kStores) {
          std::memcpy(element, &pair[i], sizeof(uint16_t));
        } else {
          std::memcpy(&pair[i], element, sizeof(uint16_t));
        }
      }
      if (!kStores) pairs[lane] = std::bit_cast<uint32_t>(pair);
    }
  }
  return true;
}

void DecodeTiles(Statement& statement, bool stores) {
  statement.RequireArchitecture(stores ? 90 : 75);
  statement.ExpectAll({"sync", "aligned", "m8n8", "b16"});
  const int count = 1 << statement.ExpectAny({"x1", "x2", "x4"});
  const int address = stores ? 0 : 1;
  Slots slots = stores ? statement.Sources(1) : statement.Targets(0);
  if (std::ssize(slots) != count) Fail("a vector of a wrong size");
  slots.insert(slots.begin(), statement.Address(address));
  Instruction& instruction =
      statement.Emit(stores ? TransferTiles<true> : TransferTiles<false>, slots, Kind::kAligned);
  instruction.count = static_cast<int16_t>(count);
  instruction.mode = statement.Take("trans") ? 1 : 0;
  instruction.space = statement.TakeSpace();
  instruction.offset = statement.operand(address).offset;
}

// Writes the tile in `pairs` to `target`, whose rows and columns are these many floats apart.
void Unpack(const Register& pairs, const float* values, float* target, ptrdiff_t row_stride,
            ptrdiff_t column_stride) {
  for (int lane = 0; lane < kLanes; ++lane) {
    float* first = target + RowOf(lane) * row_stride + ColumnOf(lane) * column_stride;
    first[0] = values[pairs[lane] & 0xffff];
    first[column_stride] = values[pairs[lane] >> 16 & 0xffff];
  }
}

// Unpacks the registers of A into [kRows][kDepth]. Its tiles go down first, and then along K.
void UnpackA(const Warp& warp, std::span<const int> slots, const float* values, float* a) {
  for (int tile = 0; tile < std::ssize(slots); ++tile) {
    Unpack(warp[slots[tile]], values, &a[tile % 2 * kTile * kDepth + tile / 2 * kTile], kDepth, 1);
  }
}

// A [kRows, kTile] part of a product, as its four registers hold it.
using Sums = std::array<std::array<float, kLanes>, 4>;

// `a` is [kRows][kDepth], and `b` is [depth][kTile] with its rows `b_stride` apart.
void MultiplyAdd(const float* a, const float* b, ptrdiff_t b_stride, int depth, Sums& sums) {
  using Vector = float __attribute__((vector_size(16), aligned(4), may_alias));
  constexpr int kRowsAtOnce = 4;
  for (int first = 0; first < kRows; first += kRowsAtOnce) {
    Vector rows[kRowsAtOnce][2] = {};
    for (int k = 0; k < depth; ++k) {
      const auto* halves = reinterpret_cast<const Vector*>(b + k * b_stride);
#pragma GCC unroll 4
      for (int i = 0; i < kRowsAtOnce; ++i) {
        rows[i][0] += a[(first + i) * kDepth + k] * halves[0];
        rows[i][1] += a[(first + i) * kDepth + k] * halves[1];
      }
    }
    for (int i = 0; i < kRowsAtOnce; ++i) {
      const int row = first + i;
#pragma GCC unroll 8
      for (int column = 0; column < kTile; ++column) {
        sums[row / kTile * 2 + column % 2][row % kTile * 4 + column / 2] +=
            rows[i][column / 4][column % 4];
      }
    }
  }
}

// The slots are those of D, C, B and A. `count` is the number of tiles along K.
bool MultiplyInWarp(Warp& warp, const Instruction& instruction, Mask lanes) {
  RequireWholeWarp(lanes);
  const std::span<const int> slots = instruction.slots;
  const float* values = ValuesOf(instruction);
  const int tiles = instruction.count;
  std::array<float, size_t{kRows} * kDepth> a;
  std::array<float, size_t{kDepth} * kTile> b;
  UnpackA(warp, slots.subspan(8 + tiles), values, a.data());
  for (int tile = 0; tile < tiles; ++tile) {
    Unpack(warp[slots[8 + tile]], values, &b[ptrdiff_t{tile} * kTile * kTile], 1, kTile);
  }
  Sums sums;
  for (int i = 0; i < 4; ++i) {
    const Register& addend = warp[slots[4 + i]];
    for (int lane = 0; lane < kLanes; ++lane) sums[i][lane] = FromBits<float>(addend[lane]);
  }
  MultiplyAdd(a.data(), b.data(), kTile, tiles * kTile, sums);
  for (int i = 0; i < 4; ++i) {
    Register& result = warp[slots[i]];
    for (int lane = 0; lane < kLanes; ++lane) result[lane] = ToBits(sums[i][lane]);
  }
  return true;
}

int TakeInputTypes(Statement& statement) {
  const bool is_bfloat = statement.ExpectAny({"f16", "bf16"}) == 1;
  statement.ExpectAll({is_bfloat ? "bf16" : "f16"});
  return is_bfloat ? kBfloat : 0;
}

void DecodeMma(Statement& statement) {
  statement.ExpectAll({"sync", "aligned", "row", "col", "f32", "f32"});
  const int tiles = 1 + statement.ExpectAny({"m16n8k8", "m16n8k16"});
  const int mode = TakeInputTypes(statement);
  statement.RequireArchitecture(tiles == 1 && mode == 0 ? 75 : 80);
  Slots slots;
  for (const auto& [part, count] : {std::pair{statement.Targets(0), 4},
                                    {statement.Sources(3), 4},
                                    {statement.Sources(2), tiles},
                                    {statement.Sources(1), 2 * tiles}}) {
    if (std::ssize(part) != count) Fail("a vector of a wrong size");
    slots.insert(slots.end(), part.begin(), part.end());
  }
  Instruction& instruction = statement.Emit(MultiplyInWarp, slots, Kind::kAligned);
  instruction.count = static_cast<int16_t>(tiles);
  instruction.mode = mode;
}

// A wgmma's sums must not be used before a wait covers it, but a compiler may copy them from one
// register to another. So until then the 32 bits of each register hold a NaN that gives the wgmma's
// number, and the sum hides in the 32 spare bits above.
constexpr uint32_t kPendingMark = 0x7fa00000;
constexpr uint32_t kWgmmaNumbers = 1 << 20;

// The number of the wgmma that a register waits for, or at least kWgmmaNumbers if there is none.
uint32_t PendingWgmma(uint64_t bits) { return static_cast<uint32_t>(bits) ^ kPendingMark; }

// Reads the [lines, kDepth] operand that a matrix descriptor describes. Element (line, k) goes to
// `target[line * line_stride + k * k_stride]`.
void ReadOperand(Block& block, const Access& access, const Clock& clock, uint64_t descriptor,
                 bool is_transposed, int lines, const float* values, float* target,
                 ptrdiff_t line_stride, ptrdiff_t k_stride) {
  const auto field = [&](int shift) {
    return static_cast<uint32_t>(descriptor >> shift & 0x3fff) << 4;
  };
  const uint32_t leading = field(16);
  const uint32_t stride = field(32);
  const uint32_t swizzle = std::array{0, 128, 64, 32}[descriptor >> 62];
  if ((descriptor >> 49 & 7) != 0) Fail("a matrix descriptor with a base offset");

  // The operand is stored in runs of kTile elements: along K, or else along the lines.
  for (int line = 0; line < lines; line += is_transposed ? kTile : 1) {
    for (int k = 0; k < kDepth; k += is_transposed ? 1 : kTile) {
      uint32_t offset = 0;
      if (swizzle == 0) {
        offset = line / kTile * stride + k / kTile * leading + (line + k) % kTile * kRowBytes;
      } else if (is_transposed) {
        offset = 2 * line / swizzle * leading + 2 * line % swizzle + k / kTile * stride +
                 k % kTile * swizzle;
      } else {
        offset = line / kTile * stride + line % kTile * swizzle + 2 * k;
      }
      const uint32_t address = Swizzle(field(0) + offset, swizzle);
      std::array<uint16_t, kTile> run;
      std::memcpy(run.data(), block.warps[0].Locate(Space::kShared, address, kRowBytes, 0, false),
                  kRowBytes);
      block.shared.Record(access, clock, address, kRowBytes);
      float* first = target + line * line_stride + k * k_stride;
      for (int i = 0; i < kTile; ++i) {
        first[i * (is_transposed ? line_stride : k_stride)] = values[run[i]];
      }
    }
  }
}

// The slots are those of D, whether to add to D, B's descriptor, and A's descriptor or registers.
// `count` is the number of columns.
void MultiplyInWarpgroup(std::span<Warp> warps, const Instruction& instruction) {
  const int columns = instruction.count;
  const std::span<const int> slots = instruction.slots;
  const std::span<const int> inputs = slots.subspan(columns / 2);
  const std::span<const int> a_slots = inputs.subspan(2);
  const auto uniform = [&](int slot) {
    for (const Warp& warp : warps) {
      for (const uint64_t bits : warp[slot]) {
        if (bits != warps[0][slot][0]) Fail("a matrix descriptor that differs between threads");
      }
    }
    return warps[0][slot][0];
  };

  Clock clock = {};
  for (Warp& warp : warps) {
    Join(clock, warp.clock);
    if (++warp.wgmmas == kWgmmaNumbers) Fail("more wgmmas than the translator can follow");
  }
  const Access access = {
      .uses_async_proxy = true,
      .actor = static_cast<int16_t>(kFirstWarpgroupActor + warps[0].index / kWarpgroupWarps),
      .time = warps[0].wgmmas,
      .line = instruction.line};
  Block& block = *warps[0].block;
  const float* values = ValuesOf(instruction);
  std::array<float, size_t{kWarpgroupWarps} * kRows * kDepth> a;
  std::array<float, size_t{kDepth} * kMaxColumns> b;
  ReadOperand(block, access, clock, uniform(inputs[1]), (instruction.mode & kTransposesB) != 0,
              columns, values, b.data(), 1, columns);
  if (a_slots.size() == 1) {
    ReadOperand(block, access, clock, uniform(a_slots[0]), (instruction.mode & kTransposesA) != 0,
                kWarpgroupWarps * kRows, values, a.data(), kDepth, 1);
  }

  for (int index = 0; index < kWarpgroupWarps; ++index) {
    Warp& warp = warps[index];
    float* rows = &a[ptrdiff_t{index} * kRows * kDepth];
    if (a_slots.size() > 1) UnpackA(warp, a_slots, values, rows);
    if ((instruction.mode & kNegates) != 0) {
      for (int i = 0; i < kRows * kDepth; ++i) rows[i] = -rows[i];
    }
    const bool adds = FromBits<bool>(warp[inputs[0]][0]);
    for (int column = 0; column < columns; column += kTile) {
      Sums sums = {};
      for (int i = 0; i < 4 && adds; ++i) {
        const Register& addend = warp[slots[column / 2 + i]];
        const int shift = PendingWgmma(addend[0]) < warp.wgmmas ? 32 : 0;
        for (int lane = 0; lane < kLanes; ++lane)
          sums[i][lane] = FromBits<float>(addend[lane] >> shift);
      }
      MultiplyAdd(rows, &b[column], columns, kDepth, sums);
      for (int i = 0; i < 4; ++i) {
        Register& result = warp[slots[column / 2 + i]];
        for (int lane = 0; lane < kLanes; ++lane) {
          result[lane] = ToBits(sums[i][lane]) << 32 | kPendingMark | warp.wgmmas;
        }
      }
    }
  }
}

// The last of the four warps to arrive multiplies for all.
bool StartWgmma(Warp& warp, const Instruction& instruction, Mask lanes) {
  RequireWholeWarp(lanes);
  if (!warp.has_wgmma_fence) Fail("a wgmma before any wgmma.fence");
  const int first = warp.index / kWarpgroupWarps * kWarpgroupWarps;
  if (first + kWarpgroupWarps > std::ssize(warp.block->warps)) Fail("an incomplete warpgroup");
  const std::span warps = std::span(warp.block->warps).subspan(first, kWarpgroupWarps);
  if (warp.wait == Warp::Wait::kNone) {
    warp.wait = Warp::Wait::kWaiting;
    warp.awaited_wgmma = &instruction;
    if (std::ranges::count(warps, &instruction, &Warp::awaited_wgmma) == kWarpgroupWarps) {
      MultiplyInWarpgroup(warps, instruction);
      for (Warp& member : warps) {
        member.wait = Warp::Wait::kReleased;
        member.awaited_wgmma = nullptr;
      }
    }
  }
  if (warp.wait == Warp::Wait::kWaiting) return false;
  warp.wait = Warp::Wait::kNone;
  return true;
}

// Ends all but the latest `mode` groups: their sums appear, and their operands may be overwritten.
bool AwaitWgmmas(Warp& warp, const Instruction& instruction, Mask /*lanes*/) {
  std::vector<uint32_t>& groups = warp.wgmma_groups;
  const ptrdiff_t ended = std::ssize(groups) - instruction.mode;
  if (ended <= 0) return true;
  const uint32_t last = groups[ended - 1];
  groups.erase(groups.begin(), groups.begin() + ended);
  uint32_t& known = warp.clock[kFirstWarpgroupActor + warp.index / kWarpgroupWarps];
  known = std::max(known, last);
  for (int slot = 0; slot < warp.block->program.slot_count; ++slot) {
    if (const uint32_t number = PendingWgmma(warp[slot][0]); number == 0 || number > last) continue;
    for (uint64_t& bits : warp[slot]) bits >>= 32;
  }
  return true;
}

void DecodeWgmmaProduct(Statement& statement) {
  const std::string_view shape = statement.ExpectPrefix("m64n");
  if (!shape.ends_with("k16")) Fail("an unknown shape");
  const auto columns = static_cast<int>(ParseDigits(shape.substr(0, shape.find('k'))));
  statement.ExpectAll({"f32"});
  int mode = TakeInputTypes(statement);
  statement.Sources(0);
  Slots slots = statement.Targets(0);
  const Slots a = statement.Sources(1);
  if (columns % kTile != 0 || columns > kMaxColumns || std::ssize(slots) != columns / 2 ||
      (a.size() != 1 && a.size() != 4)) {
    Fail("a vector of a wrong size");
  }
  slots.insert(slots.end(), {statement.Source(3), statement.Source(2)});
  slots.insert(slots.end(), a.begin(), a.end());
  if (statement.Literal(4) != statement.Literal(5)) mode |= kNegates;
  if (a.size() == 1 && statement.Literal(6) != 0) mode |= kTransposesA;
  if (statement.Literal(a.size() == 1 ? 7 : 6) != 0) mode |= kTransposesB;
  Instruction& instruction = statement.Emit(StartWgmma, slots, Kind::kAligned);
  instruction.count = static_cast<int16_t>(columns);
  instruction.mode = mode;
}

void DecodeWgmma(Statement& statement) {
  statement.RequireArchitecture(90, true);
  statement.ExpectAll({"sync", "aligned"});
  if (statement.Take("fence")) {
    statement.Emit([](Warp& warp, const Instruction&, Mask) { return warp.has_wgmma_fence = true; },
                   {}, Kind::kAligned);
  } else if (statement.Take("commit_group")) {
    const Handler commit = [](Warp& warp, const Instruction&, Mask) {
      warp.wgmma_groups.push_back(warp.wgmmas);
      return true;
    };
    statement.Emit(commit, {}, Kind::kAligned);
  } else if (statement.Take("wait_group")) {
    statement.Emit(AwaitWgmmas, {}, Kind::kAligned).mode = static_cast<int>(statement.Literal(0));
  } else {
    statement.ExpectAll({"mma_async"});
    DecodeWgmmaProduct(statement);
  }
}

}  // namespace

bool DecodeMatrix(Statement& statement) {
  const std::string_view name = statement.name();
  if (name == "ldmatrix" || name == "stmatrix") {
    DecodeTiles(statement, name == "stmatrix");
  } else if (name == "mma") {
    DecodeMma(statement);
  } else if (name == "wgmma") {
    DecodeWgmma(statement);
  } else {
    return false;
  }
  return true;
}

}  // namespace halfpipe::cuda::ptx
