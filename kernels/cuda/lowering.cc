#include "kernels/cuda/lowering.h"

#include <algorithm>
#include <set>
#include <utility>

#include "kernels/base/status_macros.h"

namespace halfpipe::cuda {
namespace {

using Kind = Instruction::Kind;

// A multiply-add on tensor cores, against an element that goes through memory.
constexpr double kMultiplyAddsPerElement = 2048;

// Of a std::set, without the element.
constexpr int64_t kTreeNodeBytes = 32 + kAllocationOverhead;

// The distinct sources of a plan.
class Sources {
 public:
  explicit Sources(CompileMeter& meter) : meter_(meter) {}

  void Add(const std::string& source) {
    if (!sources_.insert(source).second) return;
    meter_.Hold(kTreeNodeBytes + kGrowingBytes<std::string> + std::ssize(source) +
                kAllocationOverhead);
  }

  std::vector<std::string> Take() {
    std::vector<std::string> all;
    while (!sources_.empty()) all.push_back(std::move(sources_.extract(sources_.begin()).value()));
    return all;
  }

 private:
  CompileMeter& meter_;
  std::set<std::string> sources_;
};

DType ScoreType(Lane lane) { return lane == Lane::kFloat ? DType::kF32 : DType::kI64; }

Tape WithoutProductOrTopK(const Step& step) {
  const int accumulators = static_cast<int>(step.accesses.size());
  Tape tape = step.tape;
  for (Instruction& instruction : tape) {
    if (instruction.kind == Kind::kProduct) {
      instruction = {.kind = Kind::kLoad, .dtype = DType::kF32, .argument = accumulators};
    } else if (instruction.kind == Kind::kTopK) {
      instruction.kind = Kind::kStore;
      instruction.dtype = ScoreType(instruction.lane);
      instruction.argument = accumulators + 1;
    }
  }
  return tape;
}

int PlainStore(const Tape& tape) {
  const Instruction& store = tape.back();
  if (tape.front().kind != Kind::kProduct || store.kind != Kind::kStore || !IsFloat(store.dtype)) {
    return -1;
  }
  // The store would round in the same way.
  const Op rounding = store.dtype == DType::kF16 ? Op::kRoundToF16 : Op::kRoundToBf16;
  const bool only_rounds = tape.size() == 3 && IsHalf(store.dtype) &&
                           tape[1].kind == Kind::kApply && tape[1].op == rounding;
  return tape.size() == 2 || only_rounds ? store.argument : -1;
}

TapeKernel MakeWriteTop(const Instruction& top, int rank) {
  const Lane lane = top.lane;
  constexpr Lane kInteger = Lane::kInteger;
  const auto store = [](DType dtype, Lane of, int value) {
    return Instruction{Kind::kStore, Op::kAdd, dtype, of, false, {value, -1, -1}, value + 2};
  };
  return MakeTapeKernel(
      {{.kind = Kind::kLoad, .dtype = ScoreType(lane), .lane = lane, .argument = 0},
       {.kind = Kind::kLoad, .dtype = DType::kI64, .lane = kInteger, .argument = 1},
       store(top.dtype, lane, 0),
       store(DType::kI64, kInteger, 1)},
      rank, 0);
}

LoweredStep LowerStep(const Step& step, Sources& sources) {
  const int rank = static_cast<int>(step.shape.size());
  LoweredStep lowered = {MakeTapeKernel(WithoutProductOrTopK(step), rank, step.row_rank),
                         PlainStore(step.tape)};
  if (step.top_k > 0) {
    lowered.ranks_product = step.tape.size() == 2 && step.tape.front().kind == Kind::kProduct;
    lowered.write_top = MakeWriteTop(step.tape.back(), rank);
    sources.Add(lowered.write_top->source);
    sources.Add(SelectRunsSource());
    sources.Add(MergeRunsSource());
  }
  if (lowered.plain_store < 0 && !lowered.ranks_product) sources.Add(lowered.kernel.source);
  return lowered;
}

void AddCosts(const Plan& plan, const Step& step, LoweredStage& stage, LoweredPlan& lowered) {
  const auto elements = static_cast<double>(ElementCount(step.shape));
  const bool multiplies = step.kind == Step::Kind::kProduct;
  const double depth = multiplies ? static_cast<double>(step.depth()) : 0;
  stage.work += elements * (1 + depth / kMultiplyAddsPerElement);

  const auto type_of = [&](int access) { return plan.buffers[step.accesses[access].buffer].dtype; };
  const bool in_half = multiplies && IsHalf(type_of(step.product.left)) &&
                       type_of(step.product.left) == type_of(step.product.right);
  (in_half ? lowered.half_flops : lowered.other_flops) += 2 * depth * elements;
  for (const Instruction& instruction : step.tape) {
    const int cost = instruction.kind == Kind::kApply ? InfoOf(instruction.op).cost : 1;
    if (!instruction.per_row) lowered.other_flops += 2 * cost * elements;
  }
  for (const Access& access : step.accesses) {
    if (access.buffer == kNoBuffer) continue;
    const Buffer& buffer = plan.buffers[access.buffer];
    lowered.memory_bytes +=
        std::min(static_cast<double>(buffer.elements), elements * std::max(depth, 1.0)) *
        static_cast<double>(SizeOf(buffer.dtype));
  }
}

int64_t HeapBytesOf(const TapeKernel& kernel) {
  return HeapBytes(kernel.tape) + static_cast<int64_t>(kernel.source.capacity()) +
         kAllocationOverhead;
}

absl::Status AddStage(const Plan& plan, const Stage& stage, Sources& sources, LoweredPlan& lowered,
                      CompileMeter& meter) {
  constexpr int64_t kNanosecondsPerInstruction = 1500;
  // A stage has four lists.
  meter.Hold(kGrowingBytes<LoweredStage> + 4 * kAllocationOverhead +
             std::ssize(stage.steps) * kBytes<LoweredStep>);
  HP_RETURN_IF_ERROR(meter.Spend(0));
  LoweredStage& result = lowered.stages.emplace_back();
  result.steps.reserve(stage.steps.size());
  std::set<BufferId> given;
  MemoryCharge given_charge(meter);
  for (const Step& step : stage.steps) {
    const LoweredStep& added = result.steps.emplace_back(LowerStep(step, sources));
    meter.Hold(HeapBytesOf(added.kernel) + (added.write_top ? HeapBytesOf(*added.write_top) : 0));
    HP_RETURN_IF_ERROR(meter.Spend(std::ssize(step.tape) * kNanosecondsPerInstruction));
    AddCosts(plan, step, result, lowered);
    if (std::ranges::count(step.tape, Kind::kGather, &Instruction::kind) > 0) result.gathers = true;
    for (const Access& access : step.accesses) {
      if (access.buffer == kNoBuffer || plan.buffers[access.buffer].role == Buffer::Role::kComputed)
        continue;
      if (given.insert(access.buffer).second) given_charge.Add(kTreeNodeBytes);
    }
  }
  result.given.assign(given.begin(), given.end());
  meter.Hold(HeapBytes(result.given));
  return absl::OkStatus();
}

}  // namespace

std::shared_ptr<const LoweredPlan> Lower(const Plan& plan) {
  CompileMeter unguarded;
  return Lower(plan, unguarded);
}

std::shared_ptr<const LoweredPlan> Lower(const Plan& plan, CompileMeter& meter) {
  static constexpr char kOwner = 0;
  return plan.memo.GetOrMake<LoweredPlan>(&kOwner, [&]() -> std::shared_ptr<LoweredPlan> {
    auto lowered = std::make_shared<LoweredPlan>();
    // A buffer may be in two of the stages' lists.
    meter.Hold(std::ssize(plan.buffers) * 2 * kGrowingBytes<BufferId>);
    Sources sources(meter);
    for (const Stage& stage : plan.stages) {
      if (!AddStage(plan, stage, sources, *lowered, meter).ok()) return nullptr;
    }
    lowered->sources = sources.Take();
    for (BufferId id = 0; std::cmp_less(id, plan.buffers.size()); ++id) {
      const Buffer& buffer = plan.buffers[id];
      if (buffer.role != Buffer::Role::kComputed || buffer.first_stage < 0) continue;
      lowered->stages[buffer.first_stage].born.push_back(id);
      if (!buffer.is_output) lowered->stages[buffer.last_stage].dying.push_back(id);
    }
    return lowered;
  });
}

}  // namespace halfpipe::cuda
