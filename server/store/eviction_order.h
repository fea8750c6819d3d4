// Which cached tensors go first when memory is short.
#pragma once

#include <cstdint>
#include <map>
#include <unordered_map>
#include <vector>

#include "server/store/resident_tensor.h"

namespace halfpipe {

// Least recently used first. Reading a tensor only stamps it, so that calls take no shared lock;
// the order catches up when victims are chosen. Not thread-safe.
class EvictionOrder {
 public:
  void Add(const ResidentTensor& resident);
  void Remove(const ResidentTensor& resident);

  // What evicting all of them would free, at most.
  int64_t bytes() const { return bytes_; }
  // The first tensors without a reader that add up to `bytes`, or none if all of them do not.
  std::vector<const ResidentTensor*> ChooseVictims(int64_t bytes);

 private:
  using ByUse = std::multimap<uint64_t, const ResidentTensor*>;

  ByUse by_use_;
  std::unordered_map<const ResidentTensor*, ByUse::iterator> places_;
  int64_t bytes_ = 0;
};

}  // namespace halfpipe
