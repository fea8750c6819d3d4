// A step under construction, while fusion is still adding nodes to it.
#pragma once

#include <array>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "kernels/compiler/plan/steps/scan.h"
#include "kernels/compiler/plan/steps/sort.h"
#include "kernels/compiler/planner/fuse/operand.h"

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
    SymLayout layout;  // maps the index space to the node's elements
    // The instruction's operands are indices of terms. A view or a retype emits no instruction, and
    // sets `alias` to the term that it equals.
    Instruction instruction;
    int alias = -1;
    int32_t position = kNoPosition;  // as in Node
    SymAccess access;
    Operand concat;   // for a kLoadParts
    SymInt constant;  // as in Node
    absl::string_view label;
  };
  struct Store {
    int term = 0;
    SymAccess access;
  };
  // The kinds of step that a group can become. It starts as a Map.
  struct Map {};
  struct Reduce {};
  struct SegmentSum {};
  struct Product {
    // Each has K as an extra axis.
    Operand left;
    Operand right;
    SymInt depth = 1;
    bool has_columns = true;  // if false, N is 1 and the index space has no axis for it
  };
  struct TopK {
    int scores = 0;  // a term
    SymInt k = 1;
    SymAccess values;
    SymAccess positions;
    std::optional<Product> source;
  };
  struct Attention {
    // Each has two extra axes, for the position of a key and for a feature.
    Operand query;
    Operand keys;
    Operand values;
    std::optional<Operand> mask;
    std::optional<SymLayout> last_key;  // as in AttentionStep
    SymInt depth = 1;
    SymInt key_count = 1;
    DType value_type = DType::kF32;  // as in AttentionStep
    SymInt scale_bits;
    bool has_columns = true;  // if false, E is 1 and the index space has no axis for it
  };
  // A scan or a sort, whose last axis is the one that it works along.
  struct Rows {
    int elements = 0;  // a term
    SymAccess results;
    std::variant<ScanStep, SortStep> step;
  };
  struct Scatter {
    bool adds = false;
    // These have one and two extra axes: the update, and the column.
    Operand ids;
    Operand updates;
    SymInt count = 1;
    SymInt height = 1;
    SymInt width = 1;
  };
  // A convolution, or without weights a pooling.
  struct Sliding {
    // It has three extra axes of these sizes, as in SlidingStep::Planes.
    struct Planes {
      Operand operand;
      std::array<SymInt, 3> sizes;
    };

    const Node* node = nullptr;
    Planes input;
    std::optional<Planes> weights;
  };
  using Kind =
      std::variant<Map, Reduce, SegmentSum, Product, TopK, Attention, Rows, Scatter, Sliding>;

  // Of terms and stores together. It bounds a kernel's registers, arguments and compile time.
  static constexpr size_t kMaxTerms = 160;

  // The group charges its own memory to `meter`.
  Group(const SymShape& source_shape, CompileMeter& meter);

  const SymShape& shape() const { return shape_; }
  int row_rank() const { return row_rank_; }
  const SymShape& source_shape() const { return source_shape_; }
  const Kind& kind() const { return kind_; }
  const std::vector<Term>& terms() const { return terms_; }
  const std::vector<Store>& stores() const { return stores_; }
  template <typename T>
  bool is() const {
    return std::holds_alternative<T>(kind_);
  }
  // These two, and CanReduce(), name the kinds that allow something. So a new kind fuses nothing
  // but elementwise producers until it is listed.
  bool takes_stores() const {
    return is<Map>() || is<Reduce>() || is<Product>() || is<Attention>() || is<Sliding>();
  }
  bool takes_product() const { return is<Map>() || (is<TopK>() && !std::get<TopK>(kind_).source); }
  // Whether more terms may be added.
  bool has_room() const;
  Term& term(int index) { return terms_[index]; }
  // The term whose instruction gives this one its value.
  int WithoutAliases(int term) const;

  // Converts a layout over `source_shape` to one over the group's index space, by dropping the unit
  // axes.
  SymLayout Squeeze(const SymShape& source_shape, const SymLayout& layout) const;
  // Returns the term for `node` under `layout`, and whether it is new.
  std::pair<int, bool> TermFor(NodeId node, const SymLayout& layout);
  // Whether `layout` visits each of a node's `elements` exactly once, so that the group can store
  // the node. A value that is constant along a row counts as visited once per row.
  bool CanStore(const SymLayout& layout, SymInt elements) const;
  void AddStore(int term, SymAccess access);
  // For a group that has only the load, the sum and the store of a SegmentSumStep.
  void SetSegmentSum() { kind_ = SegmentSum(); }
  // Gives a map another kind, whose rows are its last `row_rank` axes.
  void SetKind(Kind kind, int row_rank = 0);
  void SetProduct(Product product);
  // Node::position of the sort, scan, top-k or scatter that the step itself computes, if any.
  int32_t writer_position() const { return writer_position_; }
  void set_writer_position(int32_t position) { writer_position_ = position; }
  // Counts an operand that a term or the kind holds against the group's room and memory.
  void Account(const Operand& operand);

  // Whether the group can reduce rows of `row_shape`, one for each element that `layout` reads.
  bool CanReduce(const SymLayout& layout, const SymShape& row_shape) const;
  // Makes `row_shape` the last axes, adding them if they are not there yet.
  void StartReducing(const SymLayout& layout, const SymShape& row_shape);

  // Gives a map a shorter axis, and a new body over that index space. Only the instructions,
  // aliases and accesses of its terms mean anything afterwards.
  void Narrow(size_t axis, SymInt size, std::vector<Term> terms, std::vector<Store> stores);
  // For a map whose work has moved into another group.
  void DropStores() { stores_.clear(); }
  bool is_dropped() const { return is<Map>() && stores_.empty(); }

 private:
  bool EndsWithRow(const SymLayout& layout, const SymShape& row_shape) const;

  template <typename T>
  void Append(std::vector<T>& vector, T element);

  MemoryCharge charge_;
  SymShape source_shape_;
  SymShape shape_;
  int row_rank_ = 0;
  int32_t writer_position_ = kNoPosition;
  std::vector<Term> terms_;
  std::vector<Store> stores_;  // none if the tape yields
  size_t extra_parts_ = 0;
  Kind kind_;
};

}  // namespace halfpipe
