// Run(): schedules blocks, their warps, and the strands into which a warp diverges.
//
// A warp runs until it must wait for another. Of its strands, the one at the earliest instruction
// runs first, so they tend to meet again where their branches do.
#include "kernels/cuda/testing/ptx/machine.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "absl/strings/str_cat.h"

namespace halfpipe::cuda::ptx {
namespace {

using Kind = Instruction::Kind;

// A warp that takes more branches than this is taken to loop for ever.
constexpr int64_t kMaxBranches = int64_t{1} << 23;

// The registers and the local memory of one warp.
struct Frame {
  std::vector<Register> registers;
  std::vector<std::byte> local;
};

// Memory that launches reuse, since fresh pages cost more than a small kernel does.
struct Workspace {
  std::array<Frame, kFirstWarpgroupActor> frames;
  SharedMemory shared;
};

std::vector<Range> TableRanges(const Program& program) {
  std::vector<Range> ranges;
  for (const std::vector<std::byte>& table : program.tables) {
    const auto begin = reinterpret_cast<uint64_t>(table.data());
    ranges.push_back({begin, begin + table.size()});
  }
  std::ranges::sort(ranges, {}, &Range::begin);
  return ranges;
}

std::vector<Range> SharedRanges(const Program& program, int dynamic_bytes) {
  std::vector<Range> ranges = program.shared;
  const uint64_t begin = program.dynamic_shared_address;
  if (dynamic_bytes > 0) ranges.push_back({begin, begin + dynamic_bytes});
  return ranges;
}

class Grid {
 public:
  Grid(const Program& program, const Launch& launch, BankConflicts& conflicts, Workspace& workspace)
      : workspace_(workspace),
        block_{.program = program,
               .launch = launch,
               .conflicts = conflicts,
               .shared = workspace.shared,
               .global_bounds = Bounds({launch.memory.begin(), launch.memory.end()}),
               .table_bounds = Bounds(TableRanges(program)),
               .shared_bounds = Bounds(SharedRanges(program, launch.dynamic_shared_bytes)),
               .local_bounds = Bounds(program.local),
               .parameter_bounds = Bounds(program.signature.parameters)} {}

  void Run() {
    for (block_index_ = block_.launch.blocks; block_index_-- > 0;) RunBlock();
  }

  std::string Where() const {
    return absl::StrCat("in warp ", warp_index_, " of block ", block_index_, ", at ",
                        DescribeLine(block_.program, current_->line));
  }

 private:
  void RunBlock() {
    const int threads = block_.launch.threads;
    block_.shared.Reset(block_.program, block_.shared_bounds.end());
    block_.mbarriers.clear();
    block_.barriers = {};
    block_.live_warps = (threads + kLanes - 1) / kLanes;
    block_.warps.assign(block_.live_warps, {.block = &block_});
    for (int i = 0; i < block_.live_warps; ++i) {
      block_.warps[i].index = i;
      block_.warps[i].live = kAllLanes >> (kLanes - std::min(kLanes, threads - i * kLanes));
    }
    while (block_.live_warps > 0) {
      bool advanced = false;
      for (Warp& warp : block_.warps) advanced |= warp.live != 0 && RunWarp(warp);
      if (!advanced) Fail("a deadlock");
    }
    for (const auto& [address, mbarrier] : block_.mbarriers) {
      if (!mbarrier.copies.empty()) Fail("a bulk copy in flight when its block ends");
    }
  }

  // Returns whether any of its lanes advanced.
  bool RunWarp(Warp& warp) {
    warp_index_ = warp.index;
    if (warp.registers == nullptr) Start(warp);
    bool advanced = false;
    for (size_t i = 0; i < warp.strands.size();) {
      if (!RunStrand(warp, i++)) continue;
      advanced = true;
      Regroup(warp.strands);
      i = 0;
    }
    if (warp.live == 0) {
      --block_.live_warps;
      idle_frames_.push_back(frame_of_[warp.index]);
    }
    return advanced;
  }

  // Warps that never wait for each other all use one frame, which stays in the host's cache.
  void Start(Warp& warp) {
    const Program& program = block_.program;
    if (idle_frames_.empty()) {
      Frame& frame = workspace_.frames[frames_used_++];
      std::vector<Register>& registers = frame.registers;
      registers.resize(std::max<size_t>(registers.size(), program.slot_count));
      for (const auto& [slot, bits] : program.constants) registers[slot].fill(bits);
      registers[kThreadsSlot].fill(block_.launch.threads);
      registers[kBlocksSlot].fill(block_.launch.blocks);
      idle_frames_.push_back(&frame);
    }
    Frame& frame = *(frame_of_[warp.index] = idle_frames_.back());
    idle_frames_.pop_back();
    frame.local.assign(block_.local_bounds.end() * kLanes, std::byte{0xff});
    warp.local = frame.local.data();
    warp.registers = frame.registers.data();
    for (const int slot : program.maybe_undefined) warp[slot].fill(~uint64_t{0});
    warp[kBlockSlot].fill(block_index_);
    for (int lane = 0; lane < kLanes; ++lane) {
      warp[kLaneSlot][lane] = lane;
      warp[kThreadSlot][lane] = warp.index * kLanes + lane;
    }
    warp.strands = {{0, warp.live}};
  }

  // Sorts the strands, merges those that have met, and drops the empty ones.
  static void Regroup(std::vector<Strand>& strands) {
    std::ranges::sort(strands, {}, &Strand::position);
    for (size_t i = 1; i < strands.size(); ++i) {
      if (strands[i].position != strands[i - 1].position) continue;
      strands[i].lanes |= std::exchange(strands[i - 1].lanes, 0);
    }
    std::erase_if(strands, [](const Strand& strand) { return strand.lanes == 0; });
  }

  // Runs a strand until it waits, splits, or reaches the next one. Returns whether it advanced.
  bool RunStrand(Warp& warp, size_t index) {
    const Instruction* instructions = block_.program.instructions.data();
    auto [position, lanes] = warp.strands[index];
    const int limit = index + 1 < warp.strands.size() ? warp.strands[index + 1].position
                                                      : std::numeric_limits<int>::max();
    bool advanced = false;
    for (bool split = false; position < limit && !split; advanced = true) {
      const Instruction& instruction = instructions[position];
      current_ = &instruction;
      Mask active = lanes;
      if (instruction.guard != kNoSlot) {
        active &= warp.Test(instruction.guard) ^ (instruction.guard_is_negated ? kAllLanes : 0);
      }
      if (active == 0) {
        ++position;
      } else if (instruction.kind == Kind::kExit) {
        warp.live &= ~active;
        lanes &= ~active;
        ++position;
        split = true;
      } else if (instruction.kind == Kind::kBranch) {
        if (++warp.branches > kMaxBranches) Fail("an endless loop");
        split = active != lanes;
        if (split) warp.strands.push_back({position + 1, lanes & ~active});
        position = static_cast<int>(instruction.offset);
        lanes = active;
      } else {
        if (instruction.kind != Kind::kPlain && !Converged(warp, instruction, lanes, active)) break;
        if (!instruction.run(warp, instruction, active)) break;
        ++position;
      }
    }
    warp.strands[index] = {position, lanes};
    return advanced;
  }

  // Whether all the lanes that must execute an instruction together are among `present`.
  static bool Converged(const Warp& warp, const Instruction& instruction, Mask present,
                        Mask active) {
    Mask needed = instruction.kind == Kind::kAligned ? kAllLanes : 0;
    if (instruction.kind == Kind::kSynchronizing) {
      const Register& members = warp[instruction.slots.back()];
      ForLanes(active, [&](int lane) {
        if ((members[lane] >> lane & 1) == 0) Fail("a lane that is not in its own member mask");
        needed |= static_cast<Mask>(members[lane]);
      });
    }
    needed &= warp.live;
    if ((needed & present & ~active) != 0) Fail("lanes that skip an instruction that needs them");
    return (needed & ~present) == 0;
  }

  Workspace& workspace_;
  Block block_;
  int frames_used_ = 0;
  std::vector<Frame*> idle_frames_;
  std::array<Frame*, kFirstWarpgroupActor> frame_of_ = {};

  int64_t block_index_ = 0;
  int warp_index_ = 0;
  const Instruction* current_ = nullptr;
};

}  // namespace

bool Bounds::Search(uint64_t address, uint64_t bytes) {
  const auto next = std::ranges::upper_bound(ranges_, address, {}, &Range::begin);
  if (next != ranges_.begin()) recent_ = next[-1];
  return Within(recent_, address, bytes);
}

Mask Warp::Test(int slot) const {
  Mask lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= (registers[slot][lane] & 1) << lane;
  return lanes;
}

std::byte* Warp::Locate(Space space, uint64_t address, uint64_t bytes, int lane,
                        bool writes) const {
  if ((address & (bytes - 1)) != 0) Fail("a misaligned address");
  switch (space) {
    case Space::kShared:
      if (!block->shared_bounds.Contain(address, bytes))
        Fail("an illegal address in shared memory");
      return block->shared.data() + address;
    case Space::kLocal:
      if (!block->local_bounds.Contain(address, bytes)) Fail("an illegal address in local memory");
      return local + lane * block->local_bounds.end() + address;
    case Space::kParameter:
      if (writes || !block->parameter_bounds.Contain(address, bytes)) {
        Fail("an illegal address in the parameters");
      }
      return const_cast<std::byte*>(block->launch.parameters.data()) + address;
    default:
      if (!block->global_bounds.Contain(address, bytes) &&
          (writes || !block->table_bounds.Contain(address, bytes))) {
        Fail("an illegal address");
      }
      return std::bit_cast<std::byte*>(address);
  }
}

Access Warp::AccessBy(Mask lanes, Access::Kind kind, const Instruction& instruction) const {
  return {.kind = kind,
          .actor = static_cast<int16_t>(index),
          .lanes = lanes,
          .time = time,
          .line = instruction.line};
}

void Warp::Release(Clock& other) {
  Join(other, clock);
  other[index] = time++;
}

absl::Status Run(const Program& program, const Launch& launch, BankConflicts& conflicts) {
  static auto* const workspace = new Workspace;
  Grid grid(program, launch, conflicts, *workspace);
  try {
    grid.Run();
  } catch (const Error& error) {
    return absl::InternalError(absl::StrCat(error.message, ", ", grid.Where()));
  }
  return absl::OkStatus();
}

}  // namespace halfpipe::cuda::ptx
