// Cuts what a call stores into pieces. They read the tensor's memory only when they are written.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/runtime/storage.h"
#include "server/durable/data_directory.h"
#include "server/store/patch.h"

namespace halfpipe::durable {

// For the bytes of a storage from `begin` up to `end`, in row-major order.
std::vector<NewPiece> PiecesOfRun(const HostBytes& memory, int64_t begin, int64_t end);
// For just the rows that change.
std::vector<NewPiece> PiecesOfRows(const ChangedRows& changes);

}  // namespace halfpipe::durable
