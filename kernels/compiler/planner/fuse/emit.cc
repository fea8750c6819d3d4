#include "kernels/compiler/planner/fuse/emit.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "kernels/compiler/planner/fuse/costliest.h"

namespace halfpipe {
namespace {

class StepEmitter {
 public:
  StepEmitter(const Group& group, const std::vector<Buffer>& buffers)
      : group_(group),
        buffers_(buffers),
        rank_(group.shape().size()),
        emitted_(group.terms().size(), -1) {
    step_.shape = WithPlaceholders(group.shape());
    step_.row_rank = group.row_rank();
    step_.position = CostliestPosition(group);
  }

  StepTemplate Run() && {
    for (const Group::Store& store : group_.stores()) EmitStore(store);
    std::visit([&](const auto& kind) { step_.kind = Finish(kind); }, group_.kind());
    return {std::move(step_), std::move(constants_)};
  }

 private:
  using Kind = Instruction::Kind;

  // Drops any strides beyond the index space.
  int AddAccess(BufferId buffer, const SymLayout& layout) {
    Access access{buffer, WithPlaceholders(layout)};
    access.layout.strides.resize(rank_);
    return step_.AddAccess(std::move(access));
  }

  int AddAccess(const SymAccess& access, bool is_written) {
    const int index = AddAccess(access.buffer, access.layout);
    step_.accesses[index].is_written = is_written;
    step_.accesses[index].gathered = {access.gathered_size.ValueOrPlaceholder(),
                                      access.gathered_stride.ValueOrPlaceholder()};
    return index;
  }

  // Adds an access for each part, and returns the first. If the parts divide the index space, the
  // access before that is the position of their windows. If they divide an extra axis, each access
  // addresses the start of its part.
  int AddParts(const Operand& operand) {
    const std::optional<size_t> seam = operand.seam_axis;
    std::optional<int> position;
    if (seam && *seam < rank_) {
      SymLayout coordinate{0, SymShape(rank_, 0)};
      coordinate.strides[*seam] = 1;
      position = AddAccess(kNoBuffer, coordinate);
    }
    const int first = static_cast<int>(step_.accesses.size());
    for (size_t i = 0; i < operand.parts.size(); ++i) {
      const Parts::Part& part = operand.parts[i];
      AddAccess(operand.buffers[i], seam && !position ? part.FromBegin(*seam) : part.source.layout);
      if (!position) continue;
      step_.accesses.back().window = {*position, part.begin.ValueOrPlaceholder(),
                                      part.end.ValueOrPlaceholder()};
    }
    return first;
  }

  int64_t ExtraStride(const Parts::Part& part, size_t extra_axis) const {
    return part.source.layout.strides[rank_ + extra_axis].ValueOrPlaceholder();
  }

  // The range of a part along the operand's first extra axis, which has this `size`.
  std::pair<SymInt, SymInt> RangeOf(const Operand& operand, const Parts::Part& part,
                                    SymInt size) const {
    if (operand.seam_axis == rank_) return {part.begin, part.end};
    return {0, size};
  }

  int AddConstant(SymInt bits, Lane lane) {
    const int index = static_cast<int>(step_.constants.size());
    step_.constants.push_back(ScalarOf(bits.hint(), lane));
    if (bits.can_vary()) constants_.push_back({index, lane, bits.symbol()->variable});
    return index;
  }

  // Appends a term's instruction, after those of its operands, and returns its position in the
  // tape.
  int Emit(int index) {
    index = group_.WithoutAliases(index);
    if (emitted_[index] >= 0) return emitted_[index];
    const Group::Term& term = group_.terms()[index];
    Instruction instruction = term.instruction;
    for (int& operand : instruction.operands) {
      if (operand >= 0) operand = Emit(operand);
    }
    if (instruction.kind == Kind::kConstant) {
      instruction.argument = AddConstant(term.constant, instruction.lane);
    } else if (instruction.kind == Kind::kLoadParts) {
      instruction.argument = AddParts(term.concat) - 1;
    } else if (instruction.kind == Kind::kIota || term.access.buffer != kNoBuffer) {
      instruction.argument = AddAccess(term.access, /*is_written=*/false);
    }
    if (!term.label.empty()) step_.fused.push_back(term.label);
    step_.tape.push_back(instruction);
    return emitted_[index] = static_cast<int>(step_.tape.size()) - 1;
  }

  void EmitStore(const Group::Store& store) {
    // A store rounds by itself, so a rounding just before it would only cost time.
    const DType dtype = buffers_[store.access.buffer].dtype;
    const Group::Term& term = group_.terms()[group_.WithoutAliases(store.term)];
    const bool skips_rounding = IsHalf(dtype) && term.instruction.kind == Kind::kApply &&
                                term.instruction.op == NarrowingOp(dtype);
    const int value = Emit(skips_rounding ? term.instruction.operands[0] : store.term);
    if (skips_rounding) step_.fused.push_back(term.label);
    step_.tape.push_back({.kind = Kind::kStore,
                          .dtype = dtype,
                          .lane = step_.tape[value].lane,
                          .operands = {value, -1, -1},
                          .argument = AddAccess(store.access, /*is_written=*/true)});
  }

  void EmitYield(int term) {
    const int value = Emit(term);
    step_.tape.push_back(
        {.kind = Kind::kYield, .lane = step_.tape[value].lane, .operands = {value, -1, -1}});
  }

  // Makes the last axis the row, after adding one of size 1 if the group has none for it.
  void EndWithColumns(bool has_columns) {
    step_.row_rank = 1;
    if (!has_columns) step_.InsertUnitAxis(rank_);
  }

  // For each kind: completes a step whose stores have been emitted, and returns its parameters.
  MapStep Finish(const Group::Map& /*map*/) {
    if (step_.fused.empty()) step_.fused.emplace_back("copy");
    return {WithPlaceholders(group_.source_shape())};
  }

  static ReduceStep Finish(const Group::Reduce& /*reduce*/) { return {}; }
  static SegmentSumStep Finish(const Group::SegmentSum& /*sum*/) { return {}; }

  ProductStep Finish(const Group::Product& product) {
    const auto factor = [&](const Operand& operand) {
      ProductStep::Factor parts;
      parts.reserve(operand.parts.size());
      int access = AddParts(operand);
      for (const Parts::Part& part : operand.parts) {
        const auto [begin, end] = RangeOf(operand, part, product.depth);
        parts.push_back(
            {access++, ExtraStride(part, 0), begin.ValueOrPlaceholder(), end.ValueOrPlaceholder()});
      }
      return parts;
    };
    ProductStep finished{factor(product.left), factor(product.right),
                         product.depth.ValueOrPlaceholder()};
    EndWithColumns(product.has_columns);
    return finished;
  }

  TopKStep Finish(const Group::TopK& top_k) {
    EmitYield(top_k.scores);
    step_.fused.emplace_back("topk");
    TopKStep finished{top_k.k.ValueOrPlaceholder(), AddAccess(top_k.values, /*is_written=*/true),
                      AddAccess(top_k.positions, /*is_written=*/true)};
    if (top_k.source) finished.source = Finish(*top_k.source);
    return finished;
  }

  AttentionStep Finish(const Group::Attention& attention) {
    const auto spans = [&](const Operand& operand) {
      std::vector<AttentionStep::Span> all;
      all.reserve(operand.parts.size());
      int access = AddParts(operand);
      for (const Parts::Part& part : operand.parts) {
        const auto [begin, end] = RangeOf(operand, part, attention.key_count);
        all.push_back({access++, (end - begin).ValueOrPlaceholder(), ExtraStride(part, 0),
                       ExtraStride(part, 1)});
      }
      return all;
    };
    AttentionStep finished{.query = AddParts(attention.query),
                           .query_stride = ExtraStride(attention.query.parts[0], 1),
                           .depth = attention.depth.ValueOrPlaceholder(),
                           .key_count = attention.key_count.ValueOrPlaceholder(),
                           .keys = spans(attention.keys),
                           .values = spans(attention.values),
                           .value_type = attention.value_type,
                           .scale_bits = attention.scale_bits.ValueOrPlaceholder()};
    if (attention.mask) {
      finished.mask = {AddParts(*attention.mask), ExtraStride(attention.mask->parts[0], 0)};
    }
    if (attention.last_key) finished.last_key = AddAccess(kNoBuffer, *attention.last_key);
    EndWithColumns(attention.has_columns);
    return finished;
  }

  decltype(Step::kind) Finish(const Group::Rows& rows) {
    EmitYield(rows.elements);
    return std::visit(
        [&](auto finished) -> decltype(Step::kind) {
          finished.results = AddAccess(rows.results, /*is_written=*/true);
          return finished;
        },
        rows.step);
  }

  ScatterStep Finish(const Group::Scatter& scatter) {
    return {.adds = scatter.adds,
            .table = step_.tape.back().argument,
            .height = scatter.height.ValueOrPlaceholder(),
            .width = scatter.width.ValueOrPlaceholder(),
            .ids = AddParts(scatter.ids),
            .updates = AddParts(scatter.updates),
            .count = scatter.count.ValueOrPlaceholder(),
            .id_stride = ExtraStride(scatter.ids.parts[0], 0),
            .update_stride = ExtraStride(scatter.updates.parts[0], 0),
            .column_stride = ExtraStride(scatter.updates.parts[0], 1)};
  }

  decltype(Step::kind) Finish(const Group::Sliding& sliding) {
    const auto planes = [&](const Group::Sliding::Planes& from) {
      SlidingStep::Planes to{AddParts(from.operand)};
      for (size_t axis = 0; axis < to.axes.size(); ++axis) {
        to.axes[axis] = {from.sizes[axis].ValueOrPlaceholder(),
                         ExtraStride(from.operand.parts[0], axis)};
      }
      return to;
    };
    const Node& node = *sliding.node;
    SlidingStep common{node.window, planes(sliding.input)};
    std::ranges::copy(WithPlaceholders(node.type.shape), common.shape.begin());
    common.row_rank = sliding.weights ? 3 : 2;
    if (!sliding.weights) return PoolStep{common, node.op};
    return ConvStep{common, planes(*sliding.weights), node.index};
  }

  const Group& group_;
  const std::vector<Buffer>& buffers_;
  const size_t rank_;
  std::vector<int> emitted_;  // for each term, its position in the tape or -1
  Step step_;
  std::vector<StepTemplate::VariableConstant> constants_;
};

}  // namespace

StepTemplate EmitStep(const Group& group, const std::vector<Buffer>& buffers) {
  return StepEmitter(group, buffers).Run();
}

}  // namespace halfpipe
