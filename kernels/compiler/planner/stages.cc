#include "kernels/compiler/planner/stages.h"

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/planner/cuts.h"

namespace halfpipe {
namespace {

// Each step and buffer has entries in a few temporary tables.
int64_t TableBytes(int64_t steps, const Plan& plan) {
  constexpr int64_t kBytesEach = 160;
  return (steps + std::ssize(plan.buffers)) * kBytesEach;
}

// The buffers that a step reads, in the order in which to compute them. The largest that can be
// passed band by band comes last, so that its producer runs just before this step and can share its
// stage.
std::vector<BufferId> InputsInOrder(const Step& step, const Plan& plan) {
  std::vector<std::pair<int64_t, BufferId>> inputs;
  for (int index = 0; std::cmp_less(index, step.accesses.size()); ++index) {
    const BufferId buffer = step.accesses[index].buffer;
    if (buffer == kNoBuffer || step.accesses[index].is_written) continue;
    inputs.emplace_back(step.NeedsWhole(index) ? 0 : plan.buffers[buffer].bytes(), buffer);
  }
  std::ranges::sort(inputs);
  std::vector<BufferId> buffers;
  buffers.reserve(inputs.size());
  for (const auto& input : inputs) buffers.push_back(input.second);
  return buffers;
}

// Whether the step leaves only a few statistics of `buffer`, a large computed one.
bool Condenses(const Step& step, const Buffer& buffer) {
  constexpr int64_t kLargeBytes = 4 << 20;
  const auto stores_elements = [](const Instruction& instruction) {
    return instruction.kind == Instruction::Kind::kStore && !instruction.per_row;
  };
  return buffer.role == Buffer::Role::kComputed && buffer.bytes() >= kLargeBytes &&
         step.Has(Instruction::Kind::kReduce) && std::ranges::none_of(step.tape, stores_elements);
}

template <typename T>
void AppendMetered(std::vector<T>& list, T element, CompileMeter& meter) {
  meter.Hold(list.empty() ? kBytes<T> + kAllocationOverhead : kGrowingBytes<T>);
  list.push_back(element);
}

// Updates the reads and the live range of each buffer that the last step added to the plan uses.
void RecordAccessesOfLastStep(Plan& plan, CompileMeter& meter) {
  const int stage = static_cast<int>(plan.stages.size()) - 1;
  const int step = static_cast<int>(plan.stages[stage].steps.size()) - 1;
  const std::vector<Access>& accesses = plan.stages[stage].steps[step].get().accesses;
  for (int index = 0; index < std::ssize(accesses); ++index) {
    const BufferId id = accesses[index].buffer;
    if (id == kNoBuffer) continue;
    Buffer& buffer = plan.buffers[id];
    if (buffer.role != Buffer::Role::kComputed) {
      if (buffer.reads.empty() || buffer.reads.back().stage != stage) {
        AppendMetered(plan.stages[stage].inputs, id, meter);
      }
      AppendMetered(buffer.reads, {stage, step, index}, meter);
      continue;
    }
    buffer.last_stage = stage;
    if (accesses[index].is_written) {
      if (buffer.first_stage < 0) buffer.first_stage = stage;
      buffer.last_write_stage = stage;
    }
    HP_DCHECK(buffer.first_stage >= 0);  // no buffer is read before it is written
  }
}

absl::Status AddStage(StepSpan steps, Plan& plan, CompileMeter& meter) {
  const int index = static_cast<int>(plan.stages.size());
  SharedRows shared(plan.buffers);
  meter.Hold(kGrowingBytes<Stage> + std::ssize(steps) * kBytes<StepSpan::value_type> +
             kAllocationOverhead);
  Stage& stage = plan.stages.emplace_back();
  stage.steps.reserve(steps.size());
  for (const Step& step : steps) {
    HP_RETURN_IF_ERROR(meter.Spend(2 * NanosecondsToScan(step)));
    shared.Add(step);
    if (kDebugChecks) step.Verify(plan.buffers);
    stage.steps.emplace_back(step);
    RecordAccessesOfLastStep(plan, meter);
  }
  for (const auto& [id, rows] : shared.written_rows()) {
    Buffer& buffer = plan.buffers[id];
    buffer.written_in_order = buffer.first_stage == index && rows % shared.rows() == 0;
  }
  stage.rows = shared.rows();
  HP_DCHECK(std::ranges::all_of(
      stage.steps, [&](const Step& step) { return step.row_count() % stage.rows == 0; }));
  return absl::OkStatus();
}

// Linear-scan allocation of the stage's band-local buffers to cells. A buffer takes the smallest
// free cell that fits, or else grows the largest free one.
absl::Status AssignCells(Stage& stage, std::vector<Buffer>& buffers, CompileMeter& meter) {
  const auto needs_cell = [&](BufferId id) {
    return id != kNoBuffer && buffers[id].band_local && !buffers[id].is_output;
  };
  absl::flat_hash_map<BufferId, const Step*> last_user;
  for (const Step& step : stage.steps) {
    HP_RETURN_IF_ERROR(meter.Spend(NanosecondsToScan(step)));
    for (const Access& access : step.accesses) {
      if (needs_cell(access.buffer)) last_user[access.buffer] = &step;
    }
  }
  std::multimap<int64_t, int> free_cells;  // by size
  for (const Step& step : stage.steps) {
    HP_RETURN_IF_ERROR(meter.Spend(2 * NanosecondsToScan(step)));
    for (const Access& access : step.accesses) {
      if (!access.is_written) continue;
      Buffer& buffer = buffers[access.buffer];
      if (!needs_cell(access.buffer)) {
        stage.written_bytes += ElementsWritten(step, access, buffer) * SizeOf(buffer.dtype);
        continue;
      }
      if (buffer.cell >= 0) continue;
      const int64_t row_bytes = buffer.bytes() / stage.rows;
      if (free_cells.empty()) {
        free_cells.emplace(0, static_cast<int>(stage.cell_row_bytes.size()));
        stage.cell_row_bytes.push_back(0);
      }
      auto best = free_cells.lower_bound(row_bytes);
      if (best == free_cells.end()) --best;
      buffer.cell = best->second;
      stage.cell_row_bytes[buffer.cell] = std::max(best->first, row_bytes);
      free_cells.erase(best);
    }
    for (const Access& access : step.accesses) {
      const auto found = last_user.find(access.buffer);
      if (found == last_user.end() || found->second != &step) continue;
      const int cell = buffers[access.buffer].cell;
      free_cells.emplace(stage.cell_row_bytes[cell], cell);
      last_user.erase(found);
    }
  }
  meter.Hold(HeapBytes(stage.cell_row_bytes));
  return absl::OkStatus();
}

absl::Status ListLifetimes(Plan& plan, CompileMeter& meter) {
  constexpr int64_t kNanosecondsPerBuffer = 20;
  for (BufferId id = 0; id < std::ssize(plan.buffers); ++id) {
    HP_RETURN_IF_ERROR(meter.Spend(kNanosecondsPerBuffer));
    const Buffer& buffer = plan.buffers[id];
    if (buffer.first_stage < 0 || buffer.cell >= 0) continue;
    AppendMetered(plan.stages[buffer.first_stage].allocated, id, meter);
    if (!buffer.is_output) AppendMetered(plan.stages[buffer.last_stage].released, id, meter);
  }
  return absl::OkStatus();
}

}  // namespace

// A topological order, depth first from the outputs, so that a large value is consumed soon after
// it is produced. Every reduction of such a value runs as soon as it can, so that they all share
// the value's stage.
absl::StatusOr<std::vector<int>> RunningOrder(const Plan& plan, CompileMeter& meter) {
  const std::vector<Step>& steps = plan.own_steps;
  MemoryCharge charge(meter, TableBytes(std::ssize(steps), plan));
  HP_RETURN_IF_ERROR(meter.Spend(0));
  // `needs` is the dependency graph. Its vertices are the steps, then the buffers, then a root that
  // needs all outputs.
  const int step_count = static_cast<int>(steps.size());
  std::vector<std::vector<int>> needs(steps.size() + plan.buffers.size() + 1);
  // By vertex: the writers of a buffer that have not run, and the steps that condense it.
  std::vector<int> writers_left(needs.size());
  std::multimap<int, int> condensers;
  for (int index = 0; index < step_count; ++index) {
    const Step& step = steps[index];
    charge.Add(std::ssize(step.accesses) * kGrowingBytes<int>);
    HP_RETURN_IF_ERROR(meter.Spend(NanosecondsToScan(step)));
    for (const BufferId input : InputsInOrder(step, plan)) {
      needs[index].push_back(step_count + input);
      if (!Condenses(step, plan.buffers[input])) continue;
      charge.Add(kBytes<std::pair<int, int>> + 2 * kAllocationOverhead);
      condensers.emplace(step_count + input, index);
    }
    for (const Access& access : step.accesses) {
      if (!access.is_written) continue;
      needs[step_count + access.buffer].push_back(index);
      ++writers_left[step_count + access.buffer];
    }
  }
  for (const Plan::Output& output : plan.outputs)
    needs.back().push_back(step_count + output.buffer);

  std::vector<int> order;
  std::vector<bool> seen(needs.size());
  std::vector<std::pair<int, size_t>> stack = {{static_cast<int>(needs.size()) - 1, 0}};
  constexpr int64_t kNanosecondsPerEdge = 50;
  const auto reach = [&](int task) {
    if (!seen[task]) stack.emplace_back(task, 0);
    seen[task] = true;
  };
  const auto is_written = [&](int buffer) { return writers_left[buffer] == 0; };
  const auto run = [&](int step) {
    order.push_back(step);
    for (const Access& access : steps[step].accesses) {
      if (!access.is_written || --writers_left[step_count + access.buffer] > 0) continue;
      for (auto [at, end] = condensers.equal_range(step_count + access.buffer);
           at != end && meter.Spend(kNanosecondsPerEdge).ok(); ++at) {
        if (std::ranges::all_of(needs[at->second], is_written)) reach(at->second);
      }
    }
  };
  while (!stack.empty()) {
    HP_RETURN_IF_ERROR(meter.Spend(kNanosecondsPerEdge));
    auto& [task, next] = stack.back();
    if (next < needs[task].size()) {
      reach(needs[task][next++]);
      continue;
    }
    const int done = task;
    stack.pop_back();
    if (done < step_count) run(done);
  }
  return order;
}

bool StagesAlike(const Step& a, const Step& b, const std::vector<Buffer>& buffers) {
  const auto alike = [&](const Access& in_a, const Access& in_b) {
    if (in_a.buffer == kNoBuffer || buffers[in_a.buffer].role != Buffer::Role::kComputed)
      return true;
    return in_a.layout.strides == in_b.layout.strides &&
           (!in_a.window || a.SeamAxis(*in_a.window) == b.SeamAxis(*in_b.window));
  };
  return a.shape == b.shape && a.row_rank == b.row_rank &&
         std::ranges::equal(a.accesses, b.accesses, alike);
}

absl::Status ArrangeStages(StepSpan steps, Plan& plan, CompileMeter& meter,
                           int64_t light_row_bytes) {
  const MemoryCharge charge(meter, TableBytes(std::ssize(steps), plan));
  HP_RETURN_IF_ERROR(meter.Spend(0));
  HP_ASSIGN_OR_RETURN(const std::vector<size_t> ends,
                      StageEnds(steps, plan.buffers, light_row_bytes, meter));
  size_t begin = 0;
  for (const size_t end : ends) {
    HP_RETURN_IF_ERROR(AddStage(steps.subspan(begin, end - begin), plan, meter));
    begin = end;
  }
  for (Buffer& buffer : plan.buffers) {
    buffer.band_local = buffer.written_in_order && buffer.last_stage == buffer.first_stage;
  }
  for (Stage& stage : plan.stages) HP_RETURN_IF_ERROR(AssignCells(stage, plan.buffers, meter));
  return ListLifetimes(plan, meter);
}

}  // namespace halfpipe
