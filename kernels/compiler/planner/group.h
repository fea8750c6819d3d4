// A kernel while fusion is still adding to it.
#pragma once

#include <optional>
#include <vector>

#include "kernels/compiler/plan/plan.h"
#include "kernels/compiler/planner/simplify.h"

namespace halfpipe {

// A group grows from its stores towards its loads. Its index space has no axis of size 1.
class Group {
 public:
  // A node's elements as the group reads them. It starts open, and is then defined.
  struct Term {
    NodeId node = kNoNode;
    Layout layout;  // from the index space into the node
    // Operands are terms. A term with an `alias` is just that other term.
    Instruction instruction;
    int alias = -1;
    Access access;
    Scalar constant;
    absl::string_view label;
  };
  // A product's operands over this group's index space.
  struct Factor {
    Access access;
    int64_t depth_stride = 0;
  };
  struct Product {
    Factor left;
    Factor right;
    int64_t depth = 1;
    bool has_columns = true;  // else N is 1, and is no axis of the index space
  };
  struct TopK {
    int scores = 0;  // a term
    int64_t k = 1;
    Access values;
    Access positions;
  };

  // It counts its own memory with `meter`.
  Group(const Shape& source_shape, CompileMeter& meter);

  const Shape& shape() const { return shape_; }
  int row_rank() const { return row_rank_; }
  bool has_product() const { return product_.has_value(); }
  bool has_top_k() const { return top_k_.has_value(); }
  // Bounds a kernel's registers, arguments and compile time.
  bool has_room() const;
  Term& term(int index) { return terms_[index]; }

  // `layout`, given over the shape that the group was made for, over its index space.
  Layout Squeeze(const Shape& source_shape, const Layout& layout) const;
  // Returns the term for `node` under `layout`, and whether it is new.
  std::pair<int, bool> TermFor(NodeId node, const Layout& layout);
  // Whether a store can write the `elements` of a node that `layout` reads, each just once.
  bool CanStore(const Layout& layout, int64_t elements) const;
  void AddStore(int term, Access access);
  void SetTopK(TopK top_k);
  void SetProduct(Product product) { product_ = std::move(product); }

  // Whether the group can reduce rows of `row_shape`, one for each element that `layout` reads.
  bool CanReduce(const Layout& layout, const Shape& row_shape) const;
  // Makes `row_shape` the last axes, adding them if they are not there yet.
  void StartReducing(const Layout& layout, const Shape& row_shape);

  // Once every term is defined.
  Step ToStep(const std::vector<Buffer>& buffers) const;

 private:
  struct Store {
    int term = 0;
    Access access;
  };

  bool EndsWithRow(const Layout& layout, const Shape& row_shape) const;
  int WithoutAliases(int term) const;
  // Appends a term's instruction, after those of its operands, and returns its place in the tape.
  // `emitted` has that place for each term, or -1.
  int Emit(int index, std::vector<int>& emitted, Step& step) const;
  void EmitStore(const Store& store, DType dtype, std::vector<int>& emitted, Step& step) const;

  template <typename T>
  void Append(std::vector<T>& vector, T element);

  MemoryCharge charge_;
  Shape source_shape_;
  Shape shape_;
  int row_rank_ = 0;
  std::vector<Term> terms_;
  std::vector<Store> stores_;  // none with a top-k
  std::optional<Product> product_;
  std::optional<TopK> top_k_;
};

Shape WithoutUnitAxes(const Shape& shape);

}  // namespace halfpipe
