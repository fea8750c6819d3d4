#include "kernels/compiler/planner/simplify/split_sums.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace halfpipe {
namespace {

// The longest row that the CPU sums in one piece, and the multiply-adds in one chain of a product,
// both in units of Tactics::segment.
constexpr int64_t kSegmentsInShortRow = 8;
constexpr int64_t kSegmentsInChain = 4;

// Anything smaller fits in one band.
int64_t LeastSplit(const Tactics& tactics) { return 4 * tactics.large_elements; }

std::optional<int64_t> GcdOf(int64_t a, int64_t b, int64_t /*c*/, int /*parameter*/) {
  return std::gcd(a, b);
}

SymShape Extend(SymShape first, const SymShape& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Cuts `axis` into `count` blocks of `size` from position `begin` on. A new axis, at `position`,
// counts the blocks.
Selection BlocksOf(Selection selection, size_t axis, SymInt begin, SymInt count, SymInt size,
                   size_t position) {
  const SymInt stride = selection.layout.strides[axis];
  selection.layout.offset += begin * stride;
  selection.shape[axis] = size;
  selection.shape.insert(selection.shape.begin() + position, count);
  selection.layout.strides.insert(selection.layout.strides.begin() + position, size * stride);
  selection.is_block = true;
  return selection;
}

// Reads a reduction's operand, so that its rows are contiguous if it can be computed that way.
Pick AsRows(NodeId x, Selection selection) {
  selection.is_block = true;
  selection.row_axis = static_cast<int>(selection.shape.size()) - 1;
  return {x, std::move(selection)};
}

Node ConcatOf(const Nodes& nodes, std::vector<NodeId> parts, size_t axis) {
  Node concat{.kind = NodeKind::kConcat,
              .type = nodes[parts[0]].type,
              .exact = nodes[parts[0]].exact,
              .operands = std::move(parts),
              .index = static_cast<int>(axis)};
  concat.type.shape[axis] = 0;
  for (const NodeId part : concat.operands) concat.type.shape[axis] += nodes[part].type.shape[axis];
  return concat;
}

}  // namespace

SumSplitter::SumSplitter(const Graph& graph, GraphEditor& editor, const Tactics& tactics)
    : editor_(editor),
      nodes_(graph.nodes),
      tactics_(tactics),
      charge_(editor.meter(), std::ssize(nodes_) * (1 + kBytes<NodeId>)) {
  if (!charge_.meter().Spend(0).ok()) return;
  is_needed_otherwise_.resize(nodes_.size());
  const auto source_of = [&](NodeId id) { return editor.origin(id).source; };
  const auto need = [&](NodeId id) {
    if (source_of(id) != kNoNode) is_needed_otherwise_[source_of(id)] = true;
  };
  // Whether it reduces long rows of `source`, which a softmax or a variance then reads again.
  const auto reduces_long_rows = [&](NodeId id, NodeId source) {
    if (id == kNoNode || nodes_[id].kind != NodeKind::kReduce) return false;
    const NodeId x = nodes_[id].operands[0];
    return source_of(x) == source && editor.origin(x).is_computed &&
           nodes_[x].type.elements() / nodes_[id].type.elements() >
               kSegmentsInShortRow * tactics.segment;
  };
  std::vector<NodeId> anchors;
  anchors.reserve(nodes_.size());
  for (NodeId id = 0; id < std::ssize(nodes_); ++id) {
    const Node& node = nodes_[id];
    if (!charge_.meter().Spend(40 + 10 * std::ssize(node.operands)).ok()) return;
    anchors.push_back(AnchorOf(node, nodes_, anchors));
    if (node.kind == NodeKind::kReduce) continue;
    for (const NodeId operand : node.operands) {
      if (source_of(operand) != source_of(id)) need(operand);
      if (reduces_long_rows(anchors[operand], source_of(id))) need(id);
    }
  }
  for (const Graph::Output& output : graph.outputs) need(output.node);
}

std::optional<Node> SumSplitter::Split(const Node& node) {
  if (!editor_.has_room()) return std::nullopt;
  if (node.kind == NodeKind::kReduce) return SplitReduction(node);
  if (node.kind == NodeKind::kProduct) return SplitDepth(node);
  return std::nullopt;
}

std::optional<Node> SumSplitter::SplitReduction(const Node& reduce) {
  const NodeId x = reduce.operands[0];
  const Origin origin = editor_.origin(x);
  if (!origin.is_computed) return std::nullopt;
  // A reduction computes anything else as it goes.
  const NodeKind source = nodes_[origin.source].kind;
  if (source != NodeKind::kProduct && source != NodeKind::kReduce) return std::nullopt;
  const SymShape& shape = nodes_[x].type.shape;
  if (ElementCount(shape) < LeastSplit(tactics_)) return std::nullopt;

  const SymShape kept = WithoutUnitAxes(reduce.type.shape);
  SymShape row = WithoutUnitAxes(SymShape(shape.end() - reduce.index, shape.end()));
  const SymInt length = ElementCount(row);
  // A GPU sums a split row in another order, and the number of rows can decide whether one is
  // split. Only a product's bits may depend on that, so any other sum is split only if it is of all
  // axes.
  const bool may_reorder =
      reduce.op != Op::kAdd || source == NodeKind::kProduct || reduce.index == std::ssize(shape);
  if (!is_needed_otherwise_[origin.source] && may_reorder &&
      length > kSegmentsInShortRow * tactics_.segment) {
    const SymShape flat = Extend(kept, {length});
    if (origin.is_transposed &&
        Compose(flat, DenseLayout(flat), shape, SourceOf(nodes_, x).layout)) {
      row = {length};
    }
    if (std::optional<Node> split = SplitRows(reduce, kept, row)) return split;
  }
  if (!origin.is_transposed) return std::nullopt;
  Node reordered = reduce;
  reordered.operands = {editor_.Read(AsRows(x, Selection::All(shape)))};
  return reordered;
}

NodeId SumSplitter::ReduceRuns(const Node& reduce, NodeId x, const SymShape& shape, SymInt length) {
  Node partial = reduce;
  partial.operands = {editor_.Reshape(x, Extend(shape, {length}))};
  partial.type.shape = Extend(shape, {1});
  partial.index = 1;
  return editor_.Reshape(editor_.Add(std::move(partial)), shape);
}

// Reduces each segment of each row, and then the segments' results.
std::optional<Node> SumSplitter::SplitRows(const Node& reduce, const SymShape& kept,
                                           const SymShape& row) {
  const NodeId x = reduce.operands[0];
  const SymInt segment = tactics_.segment;
  const SymInt inner = ElementCount(row) / row[0];
  const SymShape& shape = nodes_[x].type.shape;
  if (reduce.op != Op::kAdd && inner > segment) {
    // The order does not matter, so the row's first axis can be reduced by itself, last.
    Node first = reduce;
    while (shape[shape.size() - first.index] == 1) --first.index;
    --first.index;
    first.type.shape = shape;
    std::fill_n(first.type.shape.rbegin(), first.index, 1);
    Node last = reduce;
    last.operands = {editor_.Add(SplitReduction(first).value_or(first))};
    return last;
  }
  // A block is the fewest positions along the row's first axis that make whole segments.
  const SymInt size = segment / SymInt::Apply(GcdOf, segment, inner);
  const SymInt blocks = row[0] / size;
  if (blocks < 2 || kept.size() + row.size() + 2 > kMaxRank) return std::nullopt;

  // The blocks are counted where they lie in memory, but before the last kept axis, which is then
  // the other axis of a product's matrices.
  const size_t axis = kept.size();
  const Selection all = Selection::All(Extend(kept, row));
  const SymShape strides = Pick{x, all}.BelowViews(nodes_).selection.layout.strides;
  size_t position = 0;
  while (position + 1 < axis && Abs(strides[position]) > Abs(strides[axis])) ++position;
  const Selection head = BlocksOf(all, axis, 0, blocks, size, position);
  SymShape results(head.shape.begin(), head.shape.begin() + axis + 1);
  results.push_back(size * inner / segment);
  const NodeId of_head = ReduceRuns(reduce, editor_.Read(AsRows(x, head)), results, segment);
  Shape order(results.size());
  std::iota(order.begin(), order.end(), 0);
  std::rotate(order.begin() + position, order.begin() + position + 1, order.end() - 1);
  const NodeId by_row =
      editor_.Add(editor_.ReaderOf({of_head, Selection::All(results).Permuted(order)}));
  std::vector parts = {editor_.Reshape(by_row, Extend(kept, {blocks * results.back()}))};

  if (const SymInt rest = row[0] % size; rest != 0) {
    const SymInt length = rest * inner;
    const NodeId tail =
        editor_.Reshape(editor_.Read(AsRows(x, BlocksOf(all, axis, blocks * size, 1, rest, 0))),
                        Extend(kept, {length}));
    const auto add_part = [&](SymInt begin, SymInt count, SymInt run) {
      if (count == 0 || run == 0) return;
      const NodeId runs = editor_.Add(SliceOf(nodes_, tail, axis, begin, begin + count * run));
      parts.push_back(ReduceRuns(reduce, runs, Extend(kept, {count}), run));
    };
    add_part(0, length / segment, segment);
    add_part(length - length % segment, 1, length % segment);
  }
  Node total = reduce;
  total.operands = {editor_.Add(ConcatOf(nodes_, std::move(parts), axis))};
  total.type.shape = Extend(kept, {1});
  total.index = 1;
  total.constant = reduce.op == Op::kAdd ? 1 : 0;
  const SymShape& result = reduce.type.shape;
  return editor_.ViewOf(editor_.Add(std::move(total)), result, DenseLayout(result));
}

// Computes each chain as a product of its own, and then adds their sums.
std::optional<Node> SumSplitter::SplitDepth(const Node& product) {
  const SymShape& shape = product.type.shape;
  const size_t m = shape.size() - 2;
  const SymInt depth = nodes_[product.operands[0]].type.shape.back();
  const SymInt chain = kSegmentsInChain * tactics_.segment;
  const SymInt matrix = shape[m] * shape[m + 1];
  // Whether the operand is computed in the order of K, and is much larger than the chains' sums.
  const auto is_deep = [&](size_t side) {
    const NodeId operand = product.operands[side];
    const SymInt lines = shape[m + side];
    if (depth * lines < LeastSplit(tactics_)) return false;
    const Source source = SourceOf(nodes_, operand);
    const SymShape& strides = source.layout.strides;
    return IsComputedWhole(nodes_[source.node]) &&
           Abs(strides[m + 1 - side]) > Abs(strides[m + side]) && 8 * matrix <= chain * lines;
  };
  if (depth < 2 * chain || depth > chain * chain || shape.size() >= kMaxRank ||
      !(is_deep(0) || is_deep(1))) {
    return std::nullopt;
  }

  std::vector<NodeId> parts;
  const auto add_part = [&](SymInt begin, SymInt count, SymInt size) {
    Node chains = product;
    chains.type.shape.insert(chains.type.shape.begin() + m, count);
    for (const size_t side : {0, 1}) {
      const NodeId operand = product.operands[side];
      chains.operands[side] =
          editor_.Read({operand, BlocksOf(Selection::All(nodes_[operand].type.shape), m + 1 - side,
                                          begin, count, size, m)});
    }
    parts.push_back(editor_.Add(std::move(chains)));
  };
  add_part(0, depth / chain, chain);
  if (const SymInt rest = depth % chain; rest != 0) add_part(depth - rest, 1, rest);

  const NodeId joined = editor_.Add(ConcatOf(nodes_, std::move(parts), m));
  const SymShape& joined_shape = nodes_[joined].type.shape;
  const NodeId sums = editor_.Add(
      {.kind = NodeKind::kRetype, .type = {DType::kF32, joined_shape}, .operands = {joined}});
  const SymShape batch(shape.begin(), shape.begin() + m);
  const NodeId total = AddRows(editor_.Reshape(sums, Extend(batch, {joined_shape[m], matrix})));
  return Node{.kind = NodeKind::kRetype,
              .type = product.type,
              .exact = product.exact,
              .operands = {editor_.Reshape(total, shape)}};
}

NodeId SumSplitter::AddRows(NodeId x) {
  const SymShape& shape = nodes_[x].type.shape;
  const size_t m = shape.size() - 2;
  const SymShape batch(shape.begin(), shape.begin() + m);
  const SymShape row = Extend(batch, {1, shape[m + 1]});
  const NodeId ones = editor_.Add({.type = {DType::kF32, Extend(batch, {1, shape[m]})},
                                   .constant = BitsOf({.real = 1}, Lane::kFloat)});
  const NodeId total =
      editor_.Add({.kind = NodeKind::kProduct, .type = {DType::kF32, row}, .operands = {ones, x}});

  // That product starts from +0, and so loses the sign if every term is -0. The largest term is
  // then -0 too. No total exceeds its largest term unless that is positive.
  Shape order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[m], order[m + 1]);
  const NodeId columns = editor_.Add(editor_.ReaderOf({x, Selection::All(shape).Permuted(order)}));
  const NodeId largest =
      editor_.Reshape(editor_.Add({.kind = NodeKind::kReduce,
                                   .type = {DType::kF32, Extend(batch, {shape[m + 1], 1})},
                                   .operands = {columns},
                                   .op = Op::kMaximum,
                                   .index = 1}),
                      row);
  const auto apply = [&](Op op, DType dtype, std::vector<NodeId> operands) {
    return editor_.Add({.kind = NodeKind::kApply,
                        .type = {dtype, row},
                        .operands = std::move(operands),
                        .op = op});
  };
  const NodeId zero = editor_.Add({.type = {DType::kF32, row}});
  return apply(Op::kWhere, DType::kF32,
               {apply(Op::kLessEqual, DType::kBool, {largest, zero}),
                apply(Op::kMinimum, DType::kF32, {total, largest}), total});
}

}  // namespace halfpipe
