// A persistent ordered map: copies share their nodes.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/strings/string_view.h"

namespace halfpipe {

// Immutable entries, each with a name(), in name order. A copy takes constant time and never sees
// later changes, which take logarithmic time. Distinct copies may be used from distinct threads.
//
// It is a treap. Priorities are hashes with a seed that differs in each process, so no choice of
// names makes it deep.
template <typename Entry>
class NameTree {
 public:
  using EntryPtr = std::shared_ptr<const Entry>;

  // Null if there is none.
  EntryPtr Find(absl::string_view name) const {
    for (const Node* node = root_.get(); node != nullptr;) {
      const int order = name.compare(node->entry->name());
      if (order == 0) return node->entry;
      node = (order < 0 ? node->left : node->right).get();
    }
    return nullptr;
  }

  // Replaces any entry of the same name.
  void Insert(const EntryPtr& entry) {
    const auto [before, after] = Split(root_, entry->name());
    const Node leaf{entry, absl::Hash<absl::string_view>()(entry->name())};
    root_ = Join(Join(before, With(leaf, nullptr, nullptr)), after);
  }

  void Erase(absl::string_view name) {
    const auto [before, after] = Split(root_, name);
    root_ = Join(before, after);
  }

  // Calls `visit(entry)` in order, from the name `first` on, until it returns false.
  template <typename Visit>
  void VisitFrom(absl::string_view first, const Visit& visit) const {
    VisitSubtree(root_.get(), first, visit);
  }

 private:
  struct Node;
  using NodePtr = std::shared_ptr<const Node>;
  struct Node {
    EntryPtr entry;
    size_t priority = 0;
    NodePtr left;
    NodePtr right;
  };

  static NodePtr With(const Node& node, NodePtr left, NodePtr right) {
    return std::make_shared<const Node>(
        Node{node.entry, node.priority, std::move(left), std::move(right)});
  }

  // The entries before `name`, and those after it.
  static std::pair<NodePtr, NodePtr> Split(const NodePtr& node, absl::string_view name) {
    if (node == nullptr) return {};
    const int order = name.compare(node->entry->name());
    if (order == 0) return {node->left, node->right};
    auto [before, after] = Split(order < 0 ? node->left : node->right, name);
    if (order < 0) return {std::move(before), With(*node, std::move(after), node->right)};
    return {With(*node, node->left, std::move(before)), std::move(after)};
  }

  static NodePtr Join(const NodePtr& before, const NodePtr& after) {
    if (before == nullptr) return after;
    if (after == nullptr) return before;
    if (before->priority > after->priority) {
      return With(*before, before->left, Join(before->right, after));
    }
    return With(*after, Join(before, after->left), after->right);
  }

  template <typename Visit>
  static bool VisitSubtree(const Node* node, absl::string_view first, const Visit& visit) {
    for (; node != nullptr; node = node->right.get()) {
      if (first.compare(node->entry->name()) > 0) continue;
      if (!VisitSubtree(node->left.get(), first, visit) || !visit(*node->entry)) return false;
    }
    return true;
  }

  NodePtr root_;
};

}  // namespace halfpipe
