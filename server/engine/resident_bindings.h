// The store's entries for the resident tensors that a program names, remembered between its calls.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/compiler/plan/plan.h"
#include "server/store/snapshot.h"

namespace halfpipe {

// For each of the plan's bindings, the snapshot's entry of that name, or null for an input. Only
// the names that changed since the last call of this compile are looked up. What is remembered
// lives with the plan and pins no tensor. Thread-safe, but a plan must be used with only one store.
std::vector<std::shared_ptr<const ResidentTensor>> FindResidentBindings(const Plan& plan,
                                                                        const Snapshot& snapshot);

// The memory that FindResidentBindings() adds to this plan. Resized plans share their base's.
int64_t ResidentBindingsBytes(const Plan& plan);

}  // namespace halfpipe
