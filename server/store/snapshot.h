// The resident tensors at one moment.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "kernels/compiler/expand/change_log.h"
#include "kernels/compiler/expand/compile.h"
#include "server/store/name_tree.h"
#include "server/store/resident_tensor.h"

namespace halfpipe {

// It pins every tensor that cannot be evicted, so it should not be kept for long.
class Snapshot final : public ResidentTypes {
 public:
  Snapshot(NameTree<ResidentTensor> tree, const ChangeLog& log)
      : tree_(std::move(tree)), log_(log) {}

  // Null if there is none.
  std::shared_ptr<const ResidentTensor> Lookup(absl::string_view name) const {
    return tree_.Find(name);
  }
  // The same, but NOT_FOUND if there is none. Suggesting a similar name can be slow.
  absl::StatusOr<std::shared_ptr<const ResidentTensor>> Require(absl::string_view name) const;
  // Visits, in name order, the tensors whose names start with `prefix` and sort after `after`,
  // until `visit` returns false.
  void List(absl::string_view prefix, absl::string_view after,
            const std::function<bool(const ResidentTensor&)>& visit) const;
  // `prefix` itself and the names that continue it with a dot, or none if it is empty. They point
  // into the entries.
  std::vector<absl::string_view> NamesAtOrUnder(absl::string_view prefix) const;

  std::optional<TensorType> Find(absl::string_view name) const override;
  bool HasPrefix(absl::string_view prefix) const override;
  void ForEachName(absl::string_view prefix,
                   const std::function<bool(absl::string_view)>& visit) const override;
  const ChangeLog* change_log() const override { return &log_; }

 private:
  NameTree<ResidentTensor> tree_;
  ChangeLog log_;
};

// NOT_FOUND for a name that holds no tensor.
absl::Status MissingTensorError(absl::string_view name, absl::string_view nearest = "");

}  // namespace halfpipe
