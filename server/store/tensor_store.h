// Resident tensors: immutable, by name, never evicted.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "kernels/device/value.h"
#include "kernels/program/compile.h"
#include "server/store/memory_budget.h"
#include "server/store/name_tree.h"

namespace halfpipe {

// A value and what its elements cost. Values that share their elements share one charge, which
// ends when the last name or call lets go of it.
struct ChargedValue {
  std::shared_ptr<const Reservation> charge;
  std::shared_ptr<Value> value;
};

// A name's tensor, until it is replaced. Whoever points to it pins the tensor.
struct Resident {
  // What an entry costs beside its elements, so that empty tensors cannot fill the memory.
  static int64_t OverheadBytes(absl::string_view name);

  std::string name;
  ChargedValue tensor;
  Reservation overhead;
  absl::Duration expiry = absl::InfiniteDuration();  // on the store's clock
};

// The resident tensors at one moment. It pins them all, so it should not be kept for long.
class Snapshot final : public ResidentTypes {
 public:
  explicit Snapshot(NameTree<Resident> tree) : tree_(std::move(tree)) {}

  // Null if there is none.
  std::shared_ptr<const Resident> Lookup(absl::string_view name) const { return tree_.Find(name); }
  // The same, but NOT_FOUND if there is none. Finding the nearest name for it can take long.
  absl::StatusOr<std::shared_ptr<const Resident>> Require(absl::string_view name) const;
  // Visits in order those with `prefix` whose names come after `after`, while `visit` returns true.
  void List(absl::string_view prefix, absl::string_view after,
            const std::function<bool(const Resident&)>& visit) const;

  std::optional<TensorType> Find(absl::string_view name) const override;
  bool HasPrefix(absl::string_view prefix) const override;
  void ForEachName(absl::string_view prefix,
                   const std::function<bool(absl::string_view)>& visit) const override;

 private:
  NameTree<Resident> tree_;
};

// Thread-safe.
class TensorStore {
 public:
  // The time since some fixed moment.
  using Clock = std::function<absl::Duration()>;
  struct Write {
    std::string name;
    ChargedValue tensor;
    Reservation overhead;
    // If set, the name must still hold this.
    std::shared_ptr<const Resident> expected;
  };

  // The names at or under `read_only_prefixes` can be set by Preload() alone.
  explicit TensorStore(std::vector<std::string> read_only_prefixes = {}, Clock clock = SteadyTime);

  Snapshot snapshot();
  int64_t size() const;

  // Whether a call may store under `name`. Content names are the caller's to verify.
  absl::Status CheckWritable(absl::string_view name) const;
  // Makes all the writes, whose names are distinct and writable, or ends ABORTED and makes none.
  absl::Status Commit(std::vector<Write> writes, absl::Duration ttl = absl::InfiniteDuration());
  // Sets a name that is new.
  absl::Status Preload(Write write);
  // Returns how many of them there were. If one is read-only, removes none.
  absl::StatusOr<int> Erase(const std::vector<absl::string_view>& names);
  // Frees what has outlived its ttl. No method shows such a tensor, called or not.
  void Expire();

 private:
  class Transaction;
  static absl::Duration SteadyTime();
  absl::Status CheckNotReadOnly(absl::string_view name) const;

  const std::vector<std::string> read_only_prefixes_;
  const Clock clock_;
  mutable std::mutex mutex_;
  NameTree<Resident> tree_;
  int64_t size_ = 0;
  std::set<std::pair<absl::Duration, const Resident*>> expiries_;
};

}  // namespace halfpipe
