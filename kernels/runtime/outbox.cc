#include "kernels/runtime/outbox.h"

#include <utility>

namespace halfpipe {

Outbox::ParcelId Outbox::Open() {
  parcels_.emplace_back();
  return first_ + open_parcels() - 1;
}

void Outbox::Fill(ParcelId id, std::vector<Piece> pieces) {
  parcels_[id - first_] = {.filled = true, .pieces = std::move(pieces)};
  DropSpentParcels();
}

std::optional<Piece> Outbox::Take() {
  if (!has_piece()) return std::nullopt;
  Parcel& parcel = parcels_.front();
  Piece piece = std::move(parcel.pieces[parcel.taken++]);
  DropSpentParcels();
  return piece;
}

void Outbox::DropSpentParcels() {
  while (has_piece() && parcels_.front().taken == parcels_.front().pieces.size()) {
    parcels_.pop_front();
    ++first_;
  }
}

}  // namespace halfpipe
