// The types of the resident tensors, for a compile that must not pin them as a Snapshot does. A
// pinned version keeps its memory, and makes an append to a shorter one copy.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "server/store/tensor_store.h"

namespace halfpipe {

// Each answer is the store's at the time of the first such question, and then never changes. So the
// answers may be from different moments. Not thread-safe.
class LiveTypes final : public ResidentTypes {
 public:
  explicit LiveTypes(TensorStore& store) : store_(store) {}

  std::optional<TensorType> Find(absl::string_view name) const override;
  bool HasPrefix(absl::string_view prefix) const override;
  void ForEachName(absl::string_view prefix,
                   const std::function<bool(absl::string_view)>& visit) const override;

  // Whether the snapshot would have given the same answers.
  bool AgreeWith(const Snapshot& snapshot) const;
  // Whether Find() has found a tensor whose name passes `test`.
  bool FoundAny(const std::function<bool(absl::string_view)>& test) const;
  // About how much memory the answers take.
  int64_t bytes() const { return bytes_; }

 private:
  template <typename Answer, typename Ask>
  Answer Remembered(std::map<std::string, Answer>& answers, absl::string_view name, Ask ask) const;

  TensorStore& store_;
  mutable std::map<std::string, std::optional<TensorType>> types_;
  mutable std::map<std::string, bool> prefixes_;
  mutable int64_t bytes_ = 0;
};

}  // namespace halfpipe
