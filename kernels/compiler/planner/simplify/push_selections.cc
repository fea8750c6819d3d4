#include "kernels/compiler/planner/simplify/push_selections.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/compiler/planner/simplify/gather_by_parts.h"

namespace halfpipe {
namespace {

// A gather of single elements may miss the cache at each one, in each operand.
constexpr int64_t kScatteredCost = 8;

// Whether the selection, which has only moving axes, is such a gather.
bool IsScattered(const Selection& selection) {
  return selection.index && !selection.shape.empty() &&
         selection.index->source.layout.strides.back() != 0;
}

// Drops the index of each pick that reads the same element at any index. If they all do, they keep
// it, since some gather must report an index that is out of range.
void DropUnusedIndices(const Nodes& nodes, std::span<Pick> picks) {
  const auto uses_index = [&](const Pick& pick) {
    return pick.selection.index && pick.selection.index->stride != 0 &&
           nodes[pick.node].kind != NodeKind::kConstant;
  };
  if (std::ranges::none_of(picks, uses_index)) return;
  for (Pick& pick : picks) {
    if (!uses_index(pick)) pick.selection.index.reset();
  }
}

// Builds a node that has a selection's elements, from selections of the operands. The selection has
// only moving axes.
class Pusher {
 public:
  Pusher(GraphEditor& editor, NodeId id, const Tactics& tactics)
      : editor_(editor), nodes_(editor.nodes()), id_(id), node_(nodes_[id]), tactics_(tactics) {}

  std::optional<NodeId> Push(const Selection& selection) {
    switch (node_.kind) {
      case NodeKind::kRetype:
      case NodeKind::kApply:
      case NodeKind::kLookup:
        return ThroughElementwise(selection, /*whole_operands=*/0);
      case NodeKind::kContains:
        return ThroughElementwise(selection, /*whole_operands=*/1);
      case NodeKind::kGather:
        return ThroughGather(selection);
      case NodeKind::kConcat:
        return selection.index ? GatherFromParts(selection) : ThroughConcat(selection);
      case NodeKind::kProduct:
        return ThroughProduct(selection);
      case NodeKind::kReduce:
        return ThroughRows(selection, node_.index);
      case NodeKind::kTopIndices:
        return node_.type.shape.back() == 1 ? ThroughRows(selection, 1) : std::nullopt;
      case NodeKind::kView:  // a reader is left on a view only if their strides do not compose
      case NodeKind::kBinding:
      case NodeKind::kLiteral:
      case NodeKind::kConstant:
      case NodeKind::kIota:
      case NodeKind::kAttention:
      case NodeKind::kTopValues:
      case NodeKind::kScan:
      case NodeKind::kSort:
      case NodeKind::kArgsort:
      case NodeKind::kScatter:
      case NodeKind::kConv:
      case NodeKind::kPool:
        break;
    }
    return std::nullopt;
  }

 private:
  NodeId AddLike(SymShape shape, std::vector<NodeId> operands, int index) {
    Node node = node_;
    node.type.shape = std::move(shape);
    node.operands = std::move(operands);
    node.index = index;
    return editor_.Add(std::move(node));
  }

  NodeId Unpermute(NodeId id, const SymShape& shape, const Shape& order) {
    return editor_.Add(editor_.ViewOf(id, shape, Unpermuted(shape, order)));
  }

  // Whether the selection saves work even if it gathers an operand element by element.
  bool IsSparse(const Selection& selection) const {
    return kScatteredCost * ElementCount(selection.shape) <= node_.type.elements();
  }

  // Every element reads all of the first `whole_operands`, so those stay as they are.
  std::optional<NodeId> ThroughElementwise(const Selection& selection, int whole_operands) {
    std::vector<Pick> picks;
    for (const NodeId operand : std::span(node_.operands).subspan(whole_operands)) {
      picks.push_back(Pick{operand, selection}.BelowViews(nodes_));
      // The view would be stored, and is as large as this node.
      if (nodes_[picks.back().node].kind == NodeKind::kView) return std::nullopt;
    }
    DropUnusedIndices(nodes_, picks);
    std::vector operands(node_.operands.begin(), node_.operands.begin() + whole_operands);
    operands.reserve(whole_operands + picks.size());
    for (Pick& pick : picks) operands.push_back(editor_.Read(std::move(pick)));
    return AddLike(selection.shape, std::move(operands), 0);
  }

  std::optional<NodeId> ThroughGather(const Selection& selection) {
    std::optional<Selection> of_table = selection.Through(node_.type.shape, node_.layout);
    // A gather has only one index.
    if (!of_table || (of_table->index && of_table->index->stride != 0)) return std::nullopt;
    const NodeId indices = editor_.Read({node_.operands[1], selection});
    of_table->index = {SourceOf(nodes_, indices), node_.index_stride, node_.index_limit};
    return editor_.Read({node_.operands[0], *std::move(of_table)});
  }

  // A small concat is cheaper to build than to select from.
  std::optional<NodeId> GatherFromParts(const Selection& selection) {
    if (node_.type.elements() < tactics_.large_elements / 16) return std::nullopt;
    return GatherByParts(nodes_, editor_.ReaderOf({id_, selection}),
                         [&](Node node) { return editor_.Add(std::move(node)); });
  }

  std::optional<NodeId> ThroughConcat(const Selection& selection) {
    constexpr int64_t kNanosecondsPerPart = 100;
    const size_t most_parts = std::max(kMaxParts, node_.operands.size());
    editor_.meter().Spend(static_cast<int64_t>(most_parts) * kNanosecondsPerPart).IgnoreError();
    const std::optional<Parts> found =
        PartsOf(nodes_, selection.shape, {id_, selection.layout}, most_parts);
    if (!found) return std::nullopt;
    const std::optional<size_t> seam = found->seam_axis;
    std::vector<NodeId> parts;
    for (const Parts::Part& part : found->parts) {
      if (!editor_.meter().status().ok()) return std::nullopt;
      Selection of_part = selection;
      of_part.layout = seam ? part.FromBegin(*seam) : part.source.layout;
      if (seam) of_part.shape[*seam] = part.end - part.begin;
      parts.push_back(editor_.Add({.kind = NodeKind::kRetype,
                                   .type = {node_.type.dtype, of_part.shape},
                                   .exact = node_.exact,
                                   .operands = {editor_.Read({part.source.node, of_part})}}));
    }
    return seam ? AddLike(selection.shape, std::move(parts), static_cast<int>(*seam)) : parts[0];
  }

  // For a node that makes one element from the last `row_rank` axes of its operand.
  std::optional<NodeId> ThroughRows(const Selection& selection, int row_rank) {
    const SymShape& whole = nodes_[node_.operands[0]].type.shape;
    const SymShape row = WithoutUnitAxes(SymShape(whole.end() - row_rank, whole.end()));
    if (selection.shape.size() + row.size() > kMaxRank) return std::nullopt;
    const Origin& origin = editor_.origin(node_.operands[0]);
    if (origin.is_transposed && IsScattered(selection) && !IsSparse(selection)) return std::nullopt;
    Shape order(selection.shape.size());
    std::iota(order.begin(), order.end(), 0);
    // A computed operand arrives in its own order, so the rows must stay in that.
    if (selection.row_axis != kNoAxis && !origin.is_computed) {
      std::rotate(order.begin() + selection.row_axis, order.begin() + selection.row_axis + 1,
                  order.end());
    }
    Shape with_row = order;
    with_row.resize(order.size() + row.size(), kNoAxis);
    Selection rows = selection.Permuted(with_row);
    SymShape shape = rows.shape;

    const SymInt length = ElementCount(row);
    rows.layout.offset *= length;
    for (SymInt& stride : rows.layout.strides) stride *= length;
    if (rows.index) rows.index->stride *= length;
    std::ranges::copy_backward(row, rows.shape.end());
    std::ranges::copy_backward(DenseLayout(row).strides, rows.layout.strides.end());
    rows.row_axis = static_cast<int>(with_row.size()) - 1;
    const NodeId operand = editor_.Read({node_.operands[0], std::move(rows)});
    const int index = node_.kind == NodeKind::kReduce ? static_cast<int>(row.size()) : 0;
    return Unpermute(AddLike(std::move(shape), {operand}, index), selection.shape, order);
  }

  // The last axis that moves only the left operand becomes M, and likewise for the right and N. All
  // others become batch axes.
  std::optional<NodeId> ThroughProduct(const Selection& selection) {
    const SymShape& shape = node_.type.shape;
    const SymInt depth = nodes_[node_.operands[0]].type.shape.back();
    std::array<Pick, 2> factors;  // each at k = 0
    std::array<SymInt, 2> depth_strides;
    for (const size_t side : {0, 1}) {
      const NodeId operand = node_.operands[side];
      Pick all = Pick{operand, Selection::All(nodes_[operand].type.shape)}.BelowViews(nodes_);
      depth_strides[side] = std::exchange(all.selection.layout.strides[shape.size() - 1 - side], 0);
      std::optional<Selection> lines = selection.Through(shape, all.selection.layout);
      if (!lines) return std::nullopt;
      factors[side] = {all.node, *std::move(lines)};
      factors[side].selection.row_axis = kNoAxis;
    }
    DropUnusedIndices(nodes_, factors);

    std::array<int64_t, 2> line_axes = {kNoAxis, kNoAxis};
    std::array<SymInt, 2> line_counts = {1, 1};
    for (int64_t axis = 0; axis < std::ssize(selection.shape); ++axis) {
      for (const size_t side : {0, 1}) {
        if (!factors[side].selection.Moves(axis)) continue;
        line_counts[side] *= selection.shape[axis];
        if (!factors[1 - side].selection.Moves(axis)) line_axes[side] = axis;
      }
    }
    // Scattered elements each need a row and a column, which may be more to copy than the product
    // had to read.
    const SymInt most_lines = node_.type.elements() / Min(shape.back(), shape.rbegin()[1]);
    if (Max(line_counts[0], line_counts[1]) > most_lines) return std::nullopt;

    // Gathering an operand's columns is slower than multiplying all of them by a few lines.
    constexpr int64_t kFewLines = 64;
    for (const size_t side : {0, 1}) {
      const Selection& lines = factors[side].selection;
      if (IsScattered(lines.Permuted(lines.MovingAxes())) && Abs(depth_strides[side]) > 1 &&
          line_counts[1 - side] < kFewLines && !IsSparse(selection)) {
        return std::nullopt;
      }
    }

    // b.T @ a.T has the bits of (a @ b).T, but needs all of `a` at once.
    const Node& left = nodes_[factors[0].node];
    if (selection.row_axis != kNoAxis && selection.row_axis == line_axes[0] &&
        (left.operands.empty() || left.type.elements() < tactics_.large_elements)) {
      std::swap(factors[0], factors[1]);
      std::swap(depth_strides[0], depth_strides[1]);
      std::swap(line_axes[0], line_axes[1]);
    }
    Shape order;
    for (int64_t axis = 0; axis < std::ssize(selection.shape); ++axis) {
      if (axis != line_axes[0] && axis != line_axes[1]) order.push_back(axis);
    }
    order.insert(order.end(), line_axes.begin(), line_axes.end());
    if (order.size() > kMaxRank) return std::nullopt;

    for (const size_t side : {0, 1}) {
      const size_t depth_axis = order.size() - 1 - side;
      Selection& matrices = factors[side].selection;
      matrices = matrices.Permuted(order);
      matrices.shape[depth_axis] = depth;
      matrices.layout.strides[depth_axis] = depth_strides[side];
      if (ElementCount(matrices.shape) > kMaxElements) return std::nullopt;
    }
    std::vector operands = {editor_.Read(factors[0]), editor_.Read(factors[1])};
    return Unpermute(AddLike(selection.Permuted(order).shape, std::move(operands), 0),
                     selection.shape, order);
  }

  GraphEditor& editor_;
  const Nodes& nodes_;
  const NodeId id_;
  const Node& node_;
  const Tactics& tactics_;
};

// A selection with only moving axes, and the readers that are views of it.
struct SharedSelection {
  Selection selection;
  std::vector<std::pair<NodeId, SymLayout>> readers;
};

std::vector<SharedSelection> DistinctSelections(const Nodes& nodes,
                                                std::span<const GraphEditor::Reader> readers) {
  std::vector<SharedSelection> distinct;
  for (const GraphEditor::Reader& reader : readers) {
    Selection read = Selection::Of(nodes, nodes[reader.node]);
    read.is_block = reader.is_block;
    read.row_axis = reader.row_axis;
    const Shape order = read.MovingAxes();
    const Selection selection = read.Permuted(order);
    auto same = std::ranges::find_if(distinct, [&](const SharedSelection& shared) {
      return shared.selection.HasSameElements(selection);
    });
    if (same == distinct.end()) same = distinct.insert(same, {selection});
    same->selection.is_block |= selection.is_block;
    if (same->selection.row_axis != selection.row_axis) same->selection.row_axis = kNoAxis;
    same->readers.emplace_back(reader.node, Unpermuted(read.shape, order));
  }
  return distinct;
}

// Whether computing the selections is less than 1 / `saving` of the work of computing the node.
bool SavesWork(const Node& node, std::span<const SharedSelection> selections, int64_t saving) {
  SymInt work = 0;
  // With equal work, a gather saves storing its table, and so do blocks. Several slices would only
  // make several steps.
  bool wins_ties = true;
  for (const auto& [selection, readers] : selections) {
    // Loads widen for free.
    if (selection.index && node.kind == NodeKind::kRetype) continue;
    const SymInt elements = ElementCount(selection.shape);
    work += elements * (IsElementwise(node) && IsScattered(selection) ? kScatteredCost : 1);
    // A block that is the whole node can change only the order of its axes.
    const bool reorders = selection.row_axis != kNoAxis && selection.shape.size() > 1;
    wins_ties =
        wins_ties &&
        (selection.index || (selection.is_block && (reorders || elements < node.type.elements())));
  }
  return work * saving < node.type.elements() + (wins_ties ? 1 : 0);
}

}  // namespace

bool PushSelections(GraphEditor& editor, NodeId id, const GraphEditor::Users& users,
                    const Tactics& tactics) {
  // Readers are compared in pairs.
  constexpr int64_t kMostReaders = 64;
  constexpr int64_t kNanosecondsPerReader = 1000;
  // Several small products or reductions are slower than one, for the same elements.
  constexpr int64_t kSavingForSeveral = 16;
  constexpr int64_t kSavingBesideWhole = 4;
  const Nodes& nodes = editor.nodes();
  const Node& node = nodes[id];
  const bool is_computed = editor.origin(id).is_computed;
  const bool is_cheap = IsElementwise(node) && !is_computed;
  if (users.readers.empty()) return users.need_whole;
  if (std::ssize(users.readers) > kMostReaders || (users.need_whole && !is_cheap)) return true;
  editor.meter().Spend(std::ssize(users.readers) * kNanosecondsPerReader).IgnoreError();

  std::vector<SharedSelection> selections = DistinctSelections(nodes, users.readers);
  const auto is_block = [](const SharedSelection& shared) { return shared.selection.is_block; };
  const bool are_several =
      is_computed && selections.size() > 1 && !std::ranges::all_of(selections, is_block);
  const bool is_needed =
      users.need_whole || !SavesWork(node, selections, are_several ? kSavingForSeveral : 1);
  if (is_needed) {
    // The other users may be able to fuse the node, but a gather would make them store it.
    std::erase_if(selections, [](const SharedSelection& each) { return !each.selection.index; });
    if (!is_cheap || selections.empty() || !SavesWork(node, selections, kSavingBesideWhole)) {
      return true;
    }
  }
  Pusher pusher(editor, id, tactics);
  for (SharedSelection& shared : selections) {
    const std::optional<NodeId> pushed =
        editor.has_room() ? pusher.Push(shared.selection) : std::nullopt;
    if (!pushed) return true;
    for (auto& [reader, layout] : shared.readers) {
      editor.Replace(reader, editor.ViewOf(*pushed, nodes[reader].type.shape, std::move(layout)));
    }
  }
  return is_needed;
}

}  // namespace halfpipe
