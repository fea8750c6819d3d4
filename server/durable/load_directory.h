// Makes a data directory's tensors resident at start-up.
#pragma once

#include "absl/status/statusor.h"
#include "server/durable/data_directory.h"
#include "server/memory/memory_budget.h"
#include "server/store/load.h"
#include "server/store/tensor_store.h"

namespace halfpipe::durable {

// Versions share their rows, as they did when they were stored. It changes no file, and leaves the
// directory ready for BeginWriting().
absl::StatusOr<LoadReport> LoadDirectory(DataDirectory& directory, MemoryBudget& budget,
                                         TensorStore& store);

}  // namespace halfpipe::durable
