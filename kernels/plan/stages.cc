#include "kernels/plan/stages.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

namespace halfpipe {
namespace {

// Steps share a stage only while one row of it stays about this small.
constexpr int64_t kMaxRowBytes = 1 << 20;

// The buffers that a step reads, with the one that is best passed band by band last.
std::vector<BufferId> InputsInOrder(const Step& step, const Plan& plan) {
  std::vector<std::pair<int64_t, BufferId>> inputs;
  for (int index = 0; std::cmp_less(index, step.accesses.size()); ++index) {
    const BufferId buffer = step.accesses[index].buffer;
    if (buffer == kNoBuffer || step.Writes(index)) continue;
    const bool needed_whole = step.kind == Step::Kind::kProduct && index == step.product.right;
    inputs.emplace_back(needed_whole ? 0 : plan.buffers[buffer].bytes(), buffer);
  }
  std::ranges::sort(inputs);
  std::vector<BufferId> buffers;
  buffers.reserve(inputs.size());
  for (const auto& input : inputs) buffers.push_back(input.second);
  return buffers;
}

// Depth first from the outputs, so that a large value is used as soon as it is made.
std::vector<int> RunningOrder(const std::vector<Step>& steps, const Plan& plan) {
  // Tasks are steps, then buffers, then the root.
  const int step_count = static_cast<int>(steps.size());
  std::vector<std::vector<int>> needs(steps.size() + plan.buffers.size() + 1);
  for (int index = 0; index < step_count; ++index) {
    const Step& step = steps[index];
    for (const BufferId input : InputsInOrder(step, plan))
      needs[index].push_back(step_count + input);
    for (int access = 0; std::cmp_less(access, step.accesses.size()); ++access) {
      if (step.Writes(access)) needs[step_count + step.accesses[access].buffer].push_back(index);
    }
  }
  for (const Plan::Output& output : plan.outputs)
    needs.back().push_back(step_count + output.buffer);

  std::vector<int> order;
  std::vector<bool> seen(needs.size());
  std::vector<std::pair<int, size_t>> stack = {{static_cast<int>(needs.size()) - 1, 0}};
  while (!stack.empty()) {
    auto& [task, next] = stack.back();
    if (next == needs[task].size()) {
      if (task < step_count) order.push_back(task);
      stack.pop_back();
    } else if (const int need = needs[task][next++]; !seen[need]) {
      seen[need] = true;
      stack.emplace_back(need, 0);
    }
  }
  return order;
}

// The most equal shares of the step such that each stays within the same share of the buffer.
int64_t LocalRows(const Step& step, const Access& access, const Buffer& buffer) {
  int64_t rows = 1;
  int64_t share = buffer.elements;
  for (size_t axis = 0; axis + step.row_rank < step.shape.size(); ++axis) {
    if (step.shape[axis] == 1) continue;
    if (access.layout.strides[axis] * step.shape[axis] != share) break;
    rows *= step.shape[axis];
    share = access.layout.strides[axis];
  }
  return rows;
}

class StageBuilder {
 public:
  explicit StageBuilder(Plan& plan) : plan_(plan), write_rows_(plan.buffers.size(), 0) {}

  void Add(Step step) {
    const int64_t written = WrittenBytes(step);
    const int64_t written_per_row = written / step.row_count();
    const int64_t rows = plan_.stages.empty() ? 0 : RowsWith(step);
    widest_ = std::max(widest_, written);
    widest_row_ = std::max(widest_row_, written_per_row);
    if (rows > 0 && widest_ / rows <= std::max(kMaxRowBytes, widest_row_)) {
      plan_.stages.back().rows = rows;
    } else {
      plan_.stages.push_back({.rows = step.row_count()});
      widest_ = written;
      widest_row_ = written_per_row;
    }
    RecordAccesses(step);
    plan_.stages.back().steps.push_back(std::move(step));
  }

  void ClassifyBuffers() {
    for (size_t id = 0; id < plan_.buffers.size(); ++id) {
      Buffer& buffer = plan_.buffers[id];
      if (buffer.first_stage < 0) continue;
      buffer.written_in_order = buffer.first_stage == buffer.last_write_stage &&
                                write_rows_[id] % plan_.stages[buffer.first_stage].rows == 0;
      buffer.band_local = buffer.written_in_order && buffer.last_stage == buffer.first_stage;
    }
  }

 private:
  int stage_index() const { return static_cast<int>(plan_.stages.size()) - 1; }

  int64_t WrittenBytes(const Step& step) const {
    int64_t bytes = 0;
    for (int index = 0; std::cmp_less(index, step.accesses.size()); ++index) {
      if (!step.Writes(index)) continue;
      bytes = std::max(bytes, plan_.buffers[step.accesses[index].buffer].bytes());
    }
    return bytes;
  }

  // How many independent rows the last stage would have with `step` in it.
  int64_t RowsWith(const Step& step) const {
    int64_t rows = std::gcd(plan_.stages.back().rows, step.row_count());
    for (int index = 0; std::cmp_less(index, step.accesses.size()); ++index) {
      const Access& access = step.accesses[index];
      if (access.buffer == kNoBuffer || step.Writes(index)) continue;
      const Buffer& buffer = plan_.buffers[access.buffer];
      if (buffer.last_write_stage != stage_index()) continue;
      rows = std::gcd(rows, std::gcd(write_rows_[access.buffer], LocalRows(step, access, buffer)));
    }
    return rows;
  }

  void RecordAccesses(const Step& step) {
    for (int index = 0; std::cmp_less(index, step.accesses.size()); ++index) {
      const Access& access = step.accesses[index];
      if (access.buffer == kNoBuffer) continue;
      Buffer& buffer = plan_.buffers[access.buffer];
      if (buffer.role != Buffer::Role::kComputed) continue;
      buffer.last_stage = stage_index();
      if (!step.Writes(index)) continue;
      if (buffer.first_stage < 0) buffer.first_stage = stage_index();
      buffer.last_write_stage = stage_index();
      int64_t& rows = write_rows_[access.buffer];
      rows = std::gcd(rows, LocalRows(step, access, buffer));
    }
  }

  Plan& plan_;
  std::vector<int64_t> write_rows_;  // the common LocalRows() of each buffer's stores
  // Of the last stage's steps: the most that one writes, in all and for one of its own rows.
  int64_t widest_ = 0;
  int64_t widest_row_ = 0;
};

void AssignCells(Stage& stage, std::vector<Buffer>& buffers) {
  const auto needs_cell = [&](BufferId id) {
    return id != kNoBuffer && buffers[id].band_local && !buffers[id].is_output;
  };
  std::map<BufferId, const Step*> last_user;
  for (const Step& step : stage.steps) {
    for (const Access& access : step.accesses) {
      if (needs_cell(access.buffer)) last_user[access.buffer] = &step;
    }
  }
  std::multimap<int64_t, int> free_cells;  // by size
  for (const Step& step : stage.steps) {
    for (const Access& access : step.accesses) {
      if (!needs_cell(access.buffer) || buffers[access.buffer].cell >= 0) continue;
      Buffer& buffer = buffers[access.buffer];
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
}

}  // namespace

void ArrangeStages(std::vector<Step> steps, Plan& plan) {
  StageBuilder builder(plan);
  for (const int index : RunningOrder(steps, plan)) builder.Add(std::move(steps[index]));
  builder.ClassifyBuffers();
  for (Stage& stage : plan.stages) AssignCells(stage, plan.buffers);
}

}  // namespace halfpipe
