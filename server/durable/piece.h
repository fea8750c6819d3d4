// How a storage's bytes lie on disk: in chunks, each of which is a list of pieces that are never
// changed. A later piece covers an earlier one. docs/data-directory.md has the format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "server/durable/file.h"
#include "server/memory/byte_size.h"

namespace halfpipe::durable {

// Part of the format. A chunk is the unit of merging, so this bounds a merge's memory and time.
inline constexpr int64_t kChunkBytes = 8 * kMiB;
// A piece up to this size goes into the catalogue, where it needs no sync of its own.
inline constexpr int64_t kMostInlineBytes = 256 * kKiB;

// An entry in the table at the start of a scattered piece. It counts from the piece's offset.
struct Range {
  uint32_t offset = 0;
  uint32_t bytes = 0;
};

// Where a piece's payload goes in its storage.
struct Placement {
  int64_t offset = 0;
  int64_t bytes = 0;  // of the payload
  // If 0, the payload is one run of bytes. If not, it is that many Ranges, and then their bytes.
  int64_t ranges = 0;

  int64_t chunk() const { return offset / kChunkBytes; }
  int64_t offset_in_chunk() const { return offset % kChunkBytes; }
  bool is_valid() const;
};

// A row of the catalogue.
struct Piece : Placement {
  int64_t id = 0;  // orders the pieces of a chunk
  int64_t storage = 0;
  int64_t file = 0;  // 0 if the payload is in the catalogue
  uint64_t checksum = 0;
};

uint64_t Checksum(Bytes bytes);

// Writes a payload over `chunk`, leaving out what lies beyond its end. DATA_LOSS if the ranges do
// not add up.
absl::Status Apply(const Placement& placement, Bytes payload, std::span<std::byte> chunk);

}  // namespace halfpipe::durable
