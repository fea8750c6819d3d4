// Streamed results that wait to be taken.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "kernels/runtime/execution.h"

namespace halfpipe {

// A reorder buffer: bands finish in any order, but their pieces must be sent in row order. A band
// opens a parcel when it starts, and fills it when it ends. Pieces leave in the order in which
// their parcels were opened. Not thread-safe.
class Outbox {
 public:
  using ParcelId = int64_t;

  ParcelId Open();
  void Fill(ParcelId id, std::vector<Piece> pieces);
  std::optional<Piece> Take();

  bool has_piece() const { return !parcels_.empty() && parcels_.front().filled; }
  // The parcels that are opened and not yet emptied. Execution bounds this count, for backpressure.
  int64_t open_parcels() const { return std::ssize(parcels_); }

 private:
  struct Parcel {
    bool filled = false;
    std::vector<Piece> pieces;
    size_t taken = 0;
  };

  void DropSpentParcels();

  std::deque<Parcel> parcels_;
  ParcelId first_ = 0;
};

}  // namespace halfpipe
