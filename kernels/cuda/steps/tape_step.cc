// Besides StepTape, this file has the StepKernel of maps and reductions, which only run their tape.
#include "kernels/cuda/steps/tape_step.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/cuda/steps/crossing.h"

namespace halfpipe::cuda {
namespace {

// Also replaces kReceive with a load, through the access that follows the nest's own.
Tape ThroughMemory(const LoopNest& nest) {
  using enum Instruction::Kind;
  Tape tape = StoringYields(nest);
  for (Instruction& instruction : tape) {
    if (instruction.kind != kReceive) continue;
    instruction = {
        .kind = kLoad, .dtype = DType::kF32, .argument = static_cast<int>(nest.accesses.size())};
  }
  return tape;
}

class TapeOnlyKernel final : public StepKernel {
 public:
  explicit TapeOnlyKernel(const StepContext& context) : tape_(context) {}

  std::vector<const std::string*> sources() const override { return {&tape_.source()}; }
  Work work() const override { return tape_.work(); }
  int64_t footprint_bytes() const override { return kBytes<TapeOnlyKernel> + tape_.heap_bytes(); }

  absl::Status Enqueue(const LaunchContext& launch, const Shape& shape,
                       std::span<const View> views) const override {
    return tape_.Launch(launch, {Shape(shape.size(), 0), shape}, views);
  }

 private:
  const StepTape tape_;
};

}  // namespace

Tape StoringYields(const LoopNest& nest) {
  Tape tape = nest.tape;
  for (Instruction& instruction : tape) {
    if (instruction.kind != Instruction::Kind::kYield) continue;
    instruction.kind = Instruction::Kind::kStore;
    instruction.dtype = LaneType(instruction.lane);
    instruction.argument = static_cast<int>(nest.accesses.size()) + 1;
  }
  return tape;
}

std::optional<int> OnlyLoad(const LoopNest& nest) {
  const Instruction& load = nest.tape.front();
  const bool is_plain = nest.tape.size() == 2 && load.kind == Instruction::Kind::kLoad;
  return is_plain ? std::optional(load.argument) : std::nullopt;
}

std::vector<Concat> ConcatsOf(const StepContext& context) {
  std::vector<Concat> concats;
  for (const int index : context.nest.InstructionsOf(Instruction::Kind::kLoadParts)) {
    Concat& concat = concats.emplace_back();
    concat.position = context.nest.tape[index].argument;
    for (const int access : context.nest.PartsAt(concat.position)) {
      const auto type = std::ranges::find(concat.types, context.TypeOf(access));
      concat.parts.push_back({access, static_cast<int>(type - concat.types.begin())});
      if (type == concat.types.end()) concat.types.push_back(context.TypeOf(access));
    }
  }
  return concats;
}

std::vector<View> TapeViews(const LoopNest& nest, const Box& chunk, std::span<const View> views,
                            const View& received, const View& yielded) {
  std::vector<View> all;
  all.reserve(views.size() + 2);
  for (const View& view : views) all.push_back(view.From(chunk.start));
  for (size_t index = 0; index < nest.accesses.size(); ++index) {
    const std::optional<Window>& window = nest.accesses[index].window;
    if (window) all[index].window_end = window->end;
  }
  all.push_back(received);
  all.push_back(yielded);
  for (View& view : std::span(all).last(2)) view.strides.resize(chunk.shape.size());
  return all;
}

StepTape::StepTape(const StepContext& context)
    : context_(context),
      kernel_(MakeTapeKernel(ThroughMemory(context.nest),
                             static_cast<int>(context.nest.shape.size()), context.nest.row_rank,
                             ConcatsOf(context), FindCrossing(context),
                             context.fast_paths.Has(FastPath::kShortRows) &&
                                 context.nest.row_length() <= kernel::kLongestHeldRow)) {}

Work WorkOfTape(const StepContext& context, int64_t reads_per_element) {
  const auto elements = static_cast<double>(context.nest.elements());
  Work work{.map_elements = elements};
  for (const Instruction& instruction : context.nest.tape) {
    const bool applies = instruction.kind == Instruction::Kind::kApply;
    const int cost = applies ? InfoOf(instruction.op).cost : 1;
    if (!instruction.per_row) work.other_flops += 2 * cost * elements;
  }
  const double most_read = elements * static_cast<double>(reads_per_element);
  for (const Access& access : context.nest.accesses) {
    if (access.buffer == kNoBuffer) continue;
    const Buffer& buffer = context.buffers[access.buffer];
    work.memory_bytes += std::min(static_cast<double>(buffer.elements), most_read) *
                         static_cast<double>(SizeOf(buffer.dtype));
  }
  return work;
}

absl::Status StepTape::Launch(const LaunchContext& launch, const Box& chunk,
                              std::span<const View> views, const View& received,
                              const View& yielded) const {
  return LaunchTape(launch, kernel_, chunk.shape,
                    TapeViews(context_.nest, chunk, views, received, yielded),
                    context_.nest.constants);
}

absl::StatusOr<ScratchArray> ScratchArray::Make(const LaunchContext& launch, DType dtype,
                                                const Shape& shape) {
  HP_ASSIGN_OR_RETURN(DeviceMemory memory,
                      launch.stream.Scratch(ElementCount(shape) * SizeOf(dtype)));
  View view = DenseView(memory.address(), dtype, shape);
  return ScratchArray{std::move(memory), std::move(view)};
}

std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const MapStep& /*map*/) {
  return std::make_unique<TapeOnlyKernel>(context);
}

std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const ReduceStep& /*reduce*/) {
  return std::make_unique<TapeOnlyKernel>(context);
}

}  // namespace halfpipe::cuda
