// Scatters into a table are repeated on an excerpt of it, which has a row for each id. Equal ids
// are found by sorting, and share one of their rows. So each row gets the same updates in the same
// order as in the table, and with them the same bits.
#include "kernels/compiler/planner/simplify/patches.h"

#include <utility>

#include "absl/container/inlined_vector.h"
#include "kernels/compiler/graph/checked_indices.h"

namespace halfpipe {
namespace {

// The nodes that lead from a binding to a version of it in which only some rows differ.
struct ScatterChain {
  NodeId binding = kNoNode;
  // In order: scatters, and conversions that leave the binding's own elements as they are.
  std::vector<NodeId> links;
  SymInt height;
  SymInt width;
  SymInt id_count = 0;
};

std::optional<ScatterChain> FindScatterChain(const Nodes& nodes, NodeId id) {
  // Kinds are compared before any sizes, so that other programs get no guards from this.
  absl::InlinedVector<NodeId, 4 * kMaxWalkDepth> path;
  const Node* scatter = nullptr;
  for (; nodes[id].kind != NodeKind::kBinding; id = nodes[id].operands[0]) {
    const Node& node = nodes[id];
    if (node.kind == NodeKind::kScatter) scatter = &node;
    const bool may_link =
        node.kind == NodeKind::kScatter || node.kind == NodeKind::kView ||
        node.kind == NodeKind::kRetype ||
        (node.kind == NodeKind::kApply && node.op == NarrowingOp(node.type.dtype));
    if (!may_link || path.size() == path.capacity()) return std::nullopt;
    path.push_back(id);
  }
  if (scatter == nullptr) return std::nullopt;
  ScatterChain chain{id, {}, scatter->type.shape[0], scatter->type.shape[1]};
  for (; !path.empty(); path.pop_back()) {
    const Node& node = nodes[path.back()];
    if (node.kind == NodeKind::kView) {
      if (!IsReshape(node, nodes)) return std::nullopt;
      continue;
    }
    const bool rounds = node.exact && NarrowingOp(node.type.dtype);
    if (rounds && node.type.dtype != nodes[id].type.dtype) return std::nullopt;
    if (node.kind == NodeKind::kScatter) {
      if (node.type.shape != scatter->type.shape) return std::nullopt;
      chain.id_count += nodes[node.operands[1]].type.elements();
    }
    chain.links.push_back(path.back());
  }
  return chain;
}

// Whether `rows` rows, each with `overhead_bytes` for its id, are clearly less than the table.
bool AreFewRows(const Nodes& nodes, const ScatterChain& chain, SymInt rows,
                int64_t overhead_bytes) {
  constexpr int64_t kSmallTableBytes = 32 << 10;
  const SymInt row_bytes = chain.width * SizeOf(nodes[chain.binding].type.dtype);
  return rows < (chain.height * row_bytes - kSmallTableBytes) / (row_bytes + overhead_bytes);
}

// For sorting the ids and numbering the distinct ones.
constexpr int64_t kExcerptBytesPerId = 96;

// Adds nodes over lists of integers, which are i64 and have one axis.
class IdArithmetic {
 public:
  IdArithmetic(const Nodes& nodes, AddNode add) : nodes_(nodes), add_(add) {}

  NodeId Reshape(NodeId id, const SymShape& shape) const {
    return View(id, shape, DenseLayout(shape));
  }

  NodeId View(NodeId id, const SymShape& shape, SymLayout layout) const {
    return add_({.kind = NodeKind::kView,
                 .type = {nodes_[id].type.dtype, shape},
                 .exact = nodes_[id].exact,
                 .operands = {id},
                 .layout = std::move(layout)});
  }

  NodeId Checked(NodeId ids, SymInt limit) const {
    return AddCheckedIndices(nodes_, ids, limit, add_);
  }

  NodeId Range(SymInt first, SymInt count) const {
    const NodeId iota = add_({.kind = NodeKind::kIota, .type = ListOf(count)});
    return Apply(Op::kIntAdd, {iota, Fill(count, first)});
  }

  NodeId Join(std::vector<NodeId> lists) const {
    SymInt count = 0;
    for (const NodeId list : lists) count += LengthOf(list);
    return add_({.kind = NodeKind::kConcat, .type = ListOf(count), .operands = std::move(lists)});
  }

  NodeId Slice(NodeId list, SymInt begin, SymInt count) const {
    return add_(SliceOf(nodes_, list, 0, begin, begin + count));
  }

  struct Sorted {
    NodeId ids;
    NodeId places;  // of each id that was given: the last position in `ids` with its value
  };
  Sorted Sort(NodeId ids) const {
    const SymInt count = LengthOf(ids);
    if (count == 1) return {ids, Fill(1, 0)};
    const NodeId order =
        add_({.kind = NodeKind::kArgsort, .type = ListOf(count), .operands = {ids}});
    const NodeId sorted = Take(ids, order);
    const NodeId differs = Apply(
        Op::kIntNotEqual, {Slice(sorted, 1, count - 1), Slice(sorted, 0, count - 1)}, DType::kBool);
    const NodeId steps = Apply(Op::kIntWhere, {differs, Fill(count - 1, 1), Fill(count - 1, 0)});
    const NodeId ranks = add_({.kind = NodeKind::kScan,
                               .type = ListOf(count),
                               .operands = {Join({Fill(1, 0), steps})},
                               .op = Op::kIntAdd});
    const NodeId lasts = Put(ranks, Range(0, count));
    return {sorted, Put(order, Take(lasts, ranks))};
  }

  // Rows of a table of any shape that is read as [height, width].
  NodeId TakeRows(NodeId table, SymInt height, SymInt width, NodeId ids) const {
    const SymShape shape = {LengthOf(ids), width};
    return Gather(table, View(ids, shape, CoordinateLayout(shape, 0)), shape,
                  CoordinateLayout(shape, 1).strides, width, height);
  }

 private:
  static SymType ListOf(SymInt count) { return {DType::kI64, {count}}; }
  SymInt LengthOf(NodeId id) const { return nodes_[id].type.shape[0]; }

  NodeId Fill(SymInt count, SymInt value) const {
    return add_({.type = ListOf(count), .constant = value});
  }
  NodeId Apply(Op op, std::vector<NodeId> operands, DType dtype = DType::kI64) const {
    const SymType type{dtype, nodes_[operands[0]].type.shape};
    return add_(
        {.kind = NodeKind::kApply, .type = type, .operands = std::move(operands), .op = op});
  }
  NodeId Gather(NodeId table, NodeId ids, const SymShape& shape, SymShape strides, SymInt stride,
                SymInt limit) const {
    return add_({.kind = NodeKind::kGather,
                 .type = {nodes_[table].type.dtype, shape},
                 .exact = nodes_[table].exact,
                 .operands = {table, ids},
                 .layout = {0, std::move(strides)},
                 .index_stride = stride,
                 .index_limit = limit});
  }
  NodeId Take(NodeId list, NodeId ids) const {
    return Gather(list, ids, {LengthOf(ids)}, {0}, 1, LengthOf(list));
  }
  // A list as long as the two, with `values` at `ids`.
  NodeId Put(NodeId ids, NodeId values) const {
    const SymShape column = {LengthOf(ids), 1};
    const NodeId blank = Reshape(Fill(column[0], 0), column);
    const NodeId put = add_({.kind = NodeKind::kScatter,
                             .type = {DType::kI64, column},
                             .operands = {blank, ids, Reshape(values, column)}});
    return Reshape(put, {column[0]});
  }

  const Nodes& nodes_;
  const AddNode add_;
};

// Some rows of a chain's result. Of those with equal ids, only the last is right.
struct Excerpt {
  NodeId ids = kNoNode;
  NodeId rows = kNoNode;
  NodeId wanted_rows = kNoNode;  // which of them each of the `wanted` ids is
};

// It has the rows that the chain changes, and unless that is kNoNode, those that `wanted` lists.
Excerpt ExcerptOf(const Nodes& nodes, const ScatterChain& chain, NodeId wanted, AddNode add) {
  const IdArithmetic ids(nodes, add);
  std::vector<NodeId> lists;
  for (const NodeId link : chain.links) {
    if (nodes[link].kind != NodeKind::kScatter) continue;
    lists.push_back(ids.Checked(nodes[link].operands[1], chain.height));
  }
  if (wanted != kNoNode) lists.push_back(ids.Checked(wanted, chain.height));
  const auto [sorted, places] = ids.Sort(ids.Join(std::move(lists)));
  NodeId rows = ids.TakeRows(chain.binding, chain.height, chain.width, sorted);
  SymInt done = 0;
  const auto places_of = [&, all = places](NodeId list) {
    const SymInt count = nodes[list].type.elements();
    return ids.Slice(all, std::exchange(done, done + count), count);
  };
  for (const NodeId link : chain.links) {
    Node node = nodes[link];
    node.type.shape = nodes[rows].type.shape;
    node.operands[0] = rows;
    if (node.kind == NodeKind::kScatter) node.operands[1] = places_of(node.operands[1]);
    rows = add(std::move(node));
  }
  return {sorted, rows, wanted != kNoNode ? places_of(wanted) : kNoNode};
}

// The same for a chain that is one scatter which replaces rows. That needs no sort.
Excerpt ReplacedRowsOf(const Nodes& nodes, const ScatterChain& chain, AddNode add) {
  const Node& scatter = nodes[chain.links[0]];
  NodeId rows = scatter.operands[2];
  if (!nodes[rows].exact) {
    rows = add({.kind = NodeKind::kApply,
                .type = nodes[rows].type,
                .operands = {rows},
                .op = *NarrowingOp(scatter.type.dtype)});
  }
  return {IdArithmetic(nodes, add).Checked(scatter.operands[1], chain.height), rows};
}

}  // namespace

bool SplitPatch(const Nodes& nodes, absl::FunctionRef<bool(int binding)> is_resident, AddNode add,
                std::vector<Graph::Output>& outputs, size_t index) {
  Graph::Output& output = outputs[index];
  const SymType& whole = nodes[output.node].type;
  const std::optional<ScatterChain> chain = FindScatterChain(nodes, output.node);
  if (!chain) return false;
  const Node& binding = nodes[chain->binding];
  if (binding.type.dtype != whole.dtype || !is_resident(binding.index)) return false;
  const bool only_replaces = chain->links.size() == 1 && nodes[chain->links[0]].index == 0;
  const int64_t overhead_bytes = only_replaces ? kBytes<int64_t> : kExcerptBytesPerId;
  if (!AreFewRows(nodes, *chain, chain->id_count, overhead_bytes)) return false;

  const Excerpt changed =
      only_replaces ? ReplacedRowsOf(nodes, *chain, add) : ExcerptOf(nodes, *chain, kNoNode, add);
  output.prefix = {binding.index, whole.elements(), whole};
  output.node = add({.type = {whole.dtype, {0}}});
  output.patch = static_cast<int>(outputs.size());
  outputs.push_back({.node = changed.ids});
  outputs.push_back({.node = changed.rows});
  return true;
}

std::optional<NodeId> GatherFromPatch(const Nodes& nodes, const Node& gather, AddNode add) {
  const std::optional<ScatterChain> chain = FindScatterChain(nodes, gather.operands[0]);
  if (!chain || gather.index_limit != chain->height || gather.index_stride != chain->width) {
    return std::nullopt;
  }
  // The indices repeat along each axis that is within a row.
  const SymShape& shape = gather.type.shape;
  const Node& indices = nodes[gather.operands[1]];
  SymShape distinct = shape;
  for (size_t axis = 0; axis < shape.size() && indices.kind == NodeKind::kView; ++axis) {
    if (indices.layout.strides[axis] == 0) distinct[axis] = 1;
  }
  const SymInt count = ElementCount(distinct);
  if (!AreFewRows(nodes, *chain, chain->id_count + count, kExcerptBytesPerId)) return std::nullopt;

  const IdArithmetic ids(nodes, add);
  const NodeId wanted =
      ids.Reshape(ids.View(gather.operands[1], distinct, DenseLayout(shape)), {count});
  const Excerpt excerpt = ExcerptOf(nodes, *chain, wanted, add);
  Node smaller = gather;
  smaller.operands = {excerpt.rows, ids.View(excerpt.wanted_rows, shape, DenseLayout(distinct))};
  smaller.index_limit = nodes[excerpt.rows].type.shape[0];
  return add(std::move(smaller));
}

std::optional<NodeId> SliceOfPatch(const Nodes& nodes, const Node& view, AddNode add) {
  const std::optional<ScatterChain> chain = FindScatterChain(nodes, view.operands[0]);
  if (!chain) return std::nullopt;
  SymInt lowest = view.layout.offset;
  SymInt highest = view.layout.offset;
  for (size_t axis = 0; axis < view.type.shape.size(); ++axis) {
    const SymInt reach = (view.type.shape[axis] - 1) * view.layout.strides[axis];
    (reach < 0 ? lowest : highest) += reach;
  }
  const SymInt first = lowest / chain->width;
  const SymInt count = highest / chain->width + 1 - first;
  if (!AreFewRows(nodes, *chain, chain->id_count + count, kExcerptBytesPerId)) return std::nullopt;

  const IdArithmetic ids(nodes, add);
  const Excerpt excerpt = ExcerptOf(nodes, *chain, ids.Range(first, count), add);
  const NodeId rows =
      ids.TakeRows(excerpt.rows, chain->id_count + count, chain->width, excerpt.wanted_rows);
  return ids.View(rows, view.type.shape,
                  {view.layout.offset - first * chain->width, view.layout.strides});
}

}  // namespace halfpipe
