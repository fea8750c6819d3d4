#include "kernels/compiler/library/scatter.h"

#include <array>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/functions/elementwise.h"
#include "kernels/compiler/functions/indexing.h"
#include "kernels/compiler/syntax/diagnostics.h"

namespace halfpipe::language {
namespace {

absl::StatusOr<Value> UpdateRows(GraphBuilder& graph, NodeId table, const Value& written_ids,
                                 NodeId updates, bool adds) {
  HP_ASSIGN_OR_RETURN(const NodeId ids, ToIndices(graph, written_ids, "ids"));
  const SymShape& sizes = graph.shape(table);
  const auto refuse = [&](const auto&... why) {
    return Invalid("cannot change ", graph.type(table).ToString(), " at the ids ",
                   graph.type(ids).ToString(), ": ", why...);
  };
  if (sizes.empty()) return refuse("it has no axis");
  if (graph.dtype(ids) == DType::kBool) return refuse("for a mask, write where(mask, rows, x)");
  if (!IsInteger(graph.dtype(ids))) return refuse("ids must be integers, as in i64(ids)");
  SymShape shape = graph.shape(ids);
  shape.insert(shape.end(), sizes.begin() + 1, sizes.end());
  if (const absl::Status fits = CheckShape(shape); !fits.ok()) return refuse(fits.message());
  // As in an assignment of NumPy's, the rows may have extra leading axes of size 1.
  SymShape given = graph.shape(updates);
  while (given.size() > shape.size() && given.front() == 1) given.erase(given.begin());
  if (BroadcastShapes(shape, given) != shape) {
    return refuse("rows of ", ToString(graph.shape(updates)), " do not broadcast to ",
                  ToString(shape));
  }
  if (ElementCount(shape) == 0) return Value::Of(table);
  if (sizes[0] == 0) return refuse("it has no row");

  const SymInt count = graph.type(ids).elements();
  const SymInt width = ElementCount(SymShape(sizes.begin() + 1, sizes.end()));
  const NodeId rows = graph.Broadcast(graph.Reshape(updates, given), shape);
  const NodeId changed =
      graph.Scatter(graph.Reshape(table, {sizes[0], width}), graph.Reshape(ids, {count}),
                    graph.Reshape(rows, {count, width}), adds);
  return Value::Of(graph.Reshape(changed, sizes));
}

// `updates` has the table's dtype. As in `x[ids]`, a tuple holds an index for each axis.
absl::StatusOr<Value> Update(GraphBuilder& graph, NodeId table, const Value& ids, NodeId updates,
                             bool adds) {
  if (ids.list() == nullptr || ids.list()->kind() != Sequence::Kind::kTuple) {
    return UpdateRows(graph, table, ids, updates, adds);
  }
  // Indexing the table itself first puts its own type in any error.
  HP_RETURN_IF_ERROR(Index(graph, Value::Of(table), ids).status());
  const SymShape& shape = graph.shape(table);
  const SymInt count = ElementCount(shape);
  HP_ASSIGN_OR_RETURN(const Value positions,
                      Index(graph, Value::Of(graph.Reshape(graph.Iota(count), shape)), ids));
  const absl::StatusOr<Value> flat =
      UpdateRows(graph, graph.Reshape(table, {count}), positions, updates, adds);
  if (flat.ok()) return Value::Of(graph.Reshape(flat->tensor()->node, shape));
  return Invalid("with ", graph.type(table).ToString(), " flattened, ", flat.status().message());
}

}  // namespace

absl::StatusOr<Value> Scatter(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(const NodeId table, ToTensor(graph, arguments[0], "x"));
  const TensorValue* rows = arguments[2].tensor();
  if (rows != nullptr && graph.dtype(rows->node) == graph.dtype(table)) {
    return Update(graph, table, arguments[1], rows->node, /*adds=*/false);
  }
  HP_ASSIGN_OR_RETURN(const NodeId cast, Cast(graph, arguments[2], graph.dtype(table)));
  return Update(graph, table, arguments[1], cast, /*adds=*/false);
}

absl::StatusOr<Value> ScatterAdd(GraphBuilder& graph, Arguments arguments) {
  HP_ASSIGN_OR_RETURN(NodeId table, ToTensor(graph, arguments[0], "x"));
  table = graph.dtype(table) == DType::kBool ? graph.Promote(table, DType::kI64)
                                             : WidenBytes(graph, table);
  const DType dtype = graph.dtype(table);
  const Value& rows = arguments[2];
  HP_RETURN_IF_ERROR(CheckTensorOrConstant(graph, rows, "rows"));
  if (IsFloat(CommonType(graph, std::array{Value::Of(table), rows})) && !IsFloat(dtype)) {
    return Invalid("adding ", Describe(graph, rows), " to ", graph.type(table).ToString(),
                   " would drop its fractions; start from floats, as in f32(x)");
  }
  // As in `x + rows`, nothing is rounded to 16 bits before it is added.
  HP_ASSIGN_OR_RETURN(const NodeId wide, Cast(graph, rows, IsFloat(dtype) ? DType::kF32 : dtype));
  const bool has_type = rows.tensor() != nullptr && graph.dtype(rows.tensor()->node) == dtype;
  return Update(graph, table, arguments[1],
                has_type ? rows.tensor()->node : graph.Promote(wide, dtype), /*adds=*/true);
}

}  // namespace halfpipe::language
