// A step under construction, while fusion is still adding nodes to it.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "kernels/compiler/plan/plan.h"
#include "kernels/compiler/planner/simplify.h"

namespace halfpipe {

// A group is an index space and an expression DAG of terms over it. It grows from its stores
// towards its loads: defining a term adds open terms for its operands, and the fuser later defines
// each of those as another operation or as a load. The index space has no axis of size 1.
class Group {
 public:
  // A graph node as read through one layout, so a node that is read in two ways has two terms. A
  // term is open until the fuser defines it by filling in the members after `layout`.
  struct Term {
    NodeId node = kNoNode;
    Layout layout;  // maps the index space to the node's elements
    // The instruction's operands are indices of terms. A view or a retype emits no instruction, and
    // sets `alias` to the term that it equals.
    Instruction instruction;
    int alias = -1;
    Access access;
    Scalar constant;
    absl::string_view label;
  };
  // An operand of a product, over this group's index space.
  struct Factor {
    Access access;
    int64_t depth_stride = 0;
  };
  // The kinds of step that a group can become. It starts as a Map.
  struct Map {};
  struct Reduce {};
  struct Product {
    Factor left;
    Factor right;
    int64_t depth = 1;
    bool has_columns = true;  // if false, N is 1 and the index space has no axis for it
  };
  struct TopK {
    int scores = 0;  // a term
    int64_t k = 1;
    Access values;
    Access positions;
    std::optional<Product> source;
  };

  // The group charges its own memory to `meter`.
  Group(const Shape& source_shape, CompileMeter& meter);

  const Shape& shape() const { return shape_; }
  int row_rank() const { return row_rank_; }
  template <typename Kind>
  bool is() const {
    return std::holds_alternative<Kind>(kind_);
  }
  // These two, and CanReduce(), name the kinds that allow something. So a new kind fuses nothing
  // but elementwise producers until it is listed.
  bool takes_stores() const { return is<Map>() || is<Reduce>() || is<Product>(); }
  bool takes_product() const { return is<Map>() || (is<TopK>() && !std::get<TopK>(kind_).source); }
  // Whether more terms may be added. The limit bounds a kernel's registers, arguments and compile
  // time.
  bool has_room() const;
  Term& term(int index) { return terms_[index]; }

  // Converts a layout over `source_shape` to one over the group's index space, by dropping the unit
  // axes.
  Layout Squeeze(const Shape& source_shape, const Layout& layout) const;
  // Returns the term for `node` under `layout`, and whether it is new.
  std::pair<int, bool> TermFor(NodeId node, const Layout& layout);
  // Whether `layout` visits each of a node's `elements` exactly once, so that the group can store
  // the node. A value that is constant along a row counts as visited once per row.
  bool CanStore(const Layout& layout, int64_t elements) const;
  void AddStore(int term, Access access);
  void SetTopK(TopK top_k);
  void SetProduct(Product product);

  // Whether the group can reduce rows of `row_shape`, one for each element that `layout` reads.
  bool CanReduce(const Layout& layout, const Shape& row_shape) const;
  // Makes `row_shape` the last axes, adding them if they are not there yet.
  void StartReducing(const Layout& layout, const Shape& row_shape);

  // Emits the tape. Every term must be defined.
  Step ToStep(const std::vector<Buffer>& buffers) const;

 private:
  struct Store {
    int term = 0;
    Access access;
  };

  bool EndsWithRow(const Layout& layout, const Shape& row_shape) const;
  int WithoutAliases(int term) const;
  // Appends a term's instruction, after those of its operands, and returns its position in the
  // tape. `emitted` holds that position for each term, or -1.
  int Emit(int index, std::vector<int>& emitted, Step& step) const;
  void EmitStore(const Store& store, DType dtype, std::vector<int>& emitted, Step& step) const;
  // For each kind: completes a step whose stores have been emitted, and returns its parameters.
  MapStep Finish(const Map& map, std::vector<int>& emitted, Step& step) const;
  ReduceStep Finish(const Reduce& reduce, std::vector<int>& emitted, Step& step) const;
  ProductStep Finish(const Product& product, std::vector<int>& emitted, Step& step) const;
  TopKStep Finish(const TopK& top_k, std::vector<int>& emitted, Step& step) const;

  template <typename T>
  void Append(std::vector<T>& vector, T element);

  MemoryCharge charge_;
  Shape source_shape_;
  Shape shape_;
  int row_rank_ = 0;
  std::vector<Term> terms_;
  std::vector<Store> stores_;  // none with a top-k
  std::variant<Map, Reduce, Product, TopK> kind_;
};

Shape WithoutUnitAxes(const Shape& shape);

}  // namespace halfpipe
