#include "server/store/eviction_order.h"

#include <unordered_set>

#include "kernels/base/check.h"

namespace halfpipe {

void EvictionOrder::Add(const ResidentTensor& resident) {
  HP_DCHECK(resident.is_evictable() && !places_.contains(&resident));
  places_[&resident] = by_use_.emplace(resident.last_use(), &resident);
  bytes_ += resident.charged_bytes();
}

void EvictionOrder::Remove(const ResidentTensor& resident) {
  HP_DCHECK(places_.contains(&resident));
  by_use_.erase(places_.extract(&resident).mapped());
  bytes_ -= resident.charged_bytes();
}

std::vector<const ResidentTensor*> EvictionOrder::ChooseVictims(int64_t bytes) {
  std::vector<const ResidentTensor*> victims;
  // A tensor that was read since it was queued moves to its true place, but only once, or one in
  // constant use would keep this loop going.
  std::unordered_set<const ResidentTensor*> moved;
  for (auto place = by_use_.begin(); place != by_use_.end() && bytes > 0;) {
    const ResidentTensor& resident = *place->second;
    if (resident.last_use() != place->first && moved.insert(&resident).second) {
      places_[&resident] = by_use_.emplace(resident.last_use(), &resident);
      place = by_use_.erase(place);
      continue;
    }
    if (!resident.has_reader()) {
      victims.push_back(&resident);
      bytes -= resident.charged_bytes();
    }
    ++place;
  }
  if (bytes > 0) victims.clear();
  return victims;
}

}  // namespace halfpipe
