// Which cached tensors go first when memory is short.
#pragma once

#include <cstdint>
#include <map>
#include <unordered_map>
#include <vector>

#include "server/store/resident_tensor.h"

namespace halfpipe {

// Least recently used first. Reading a tensor only updates its own timestamp, so that calls need no
// store-wide lock; the order is corrected lazily, when victims are chosen. Not thread-safe.
class EvictionOrder {
 public:
  void Add(const ResidentTensor& resident);
  void Remove(const ResidentTensor& resident);

  // What evicting all of them would free, at most.
  int64_t bytes() const { return bytes_; }
  // The least recently used tensors without a reader that add up to `bytes`. Empty if there are
  // not enough of them.
  std::vector<const ResidentTensor*> ChooseVictims(int64_t bytes);

 private:
  using ByUse = std::multimap<uint64_t, const ResidentTensor*>;

  ByUse by_use_;
  std::unordered_map<const ResidentTensor*, ByUse::iterator> places_;
  int64_t bytes_ = 0;
};

}  // namespace halfpipe
