// The heap memory that the store's indexes leave behind when tensors are deleted.
#pragma once

#include <cstdint>

#include "server/memory/memory_budget.h"

namespace halfpipe {

// The nodes of the indexes are small blocks on the heap. When most are freed, the survivors keep
// their pages from going back to the system, and only later nodes can use the holes. This charges
// the budget for an upper bound of those holes. Not thread-safe.
class IndexHoles {
 public:
  explicit IndexHoles(MemoryBudget& budget) : budget_(budget) {}

  // Adjusts the charge, given the number of nodes that the indexes have now.
  void Update(int64_t nodes);

 private:
  MemoryBudget& budget_;
  int64_t live_bytes_ = 0;
  int64_t hole_bytes_ = 0;
  Reservation charge_;
};

}  // namespace halfpipe
