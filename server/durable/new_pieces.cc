#include "server/durable/new_pieces.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

namespace halfpipe::durable {
namespace {

// The parts of changed rows that go into one piece.
struct ScatteredRuns {
  std::vector<Range> ranges;
  std::vector<int64_t> sources;  // where each is in ChangedRows::rows
  int64_t payload_bytes = 0;
};

NewPiece PieceOf(int64_t chunk, ScatteredRuns runs, const HostBytes& rows) {
  const Placement placement{chunk * kChunkBytes, runs.payload_bytes, std::ssize(runs.ranges)};
  return {placement, [runs = std::move(runs), rows](std::vector<std::byte>& payload) {
            payload.resize(runs.payload_bytes);
            std::memcpy(payload.data(), runs.ranges.data(), runs.ranges.size() * sizeof(Range));
            std::byte* next = payload.data() + runs.ranges.size() * sizeof(Range);
            for (size_t index = 0; index < runs.ranges.size(); ++index) {
              rows.Read(runs.sources[index], runs.ranges[index].bytes, next);
              next += runs.ranges[index].bytes;
            }
            return Bytes(payload);
          }};
}

}  // namespace

std::vector<NewPiece> PiecesOfRun(const HostBytes& memory, int64_t begin, int64_t end) {
  std::vector<NewPiece> pieces;
  while (begin < end) {
    const int64_t bytes = std::min(end - begin, kChunkBytes - begin % kChunkBytes);
    pieces.push_back({{begin, bytes}, [memory, begin, bytes](std::vector<std::byte>& scratch) {
                        if (begin >= memory.interleaving.bytes()) {
                          return Bytes(memory.data.get() + begin, bytes);
                        }
                        scratch.resize(bytes);
                        memory.Read(begin, bytes, scratch.data());
                        return Bytes(scratch);
                      }});
    begin += bytes;
  }
  return pieces;
}

std::vector<NewPiece> PiecesOfRows(const ChangedRows& changes) {
  constexpr int64_t kRangeBytes = sizeof(Range);
  std::vector<NewPiece> pieces;
  std::map<int64_t, ScatteredRuns> open;  // by chunk
  // Rows stay in their order within a chunk, so that the last of equal ids wins.
  for (int64_t row = 0; row < changes.count; ++row) {
    for (int64_t done = 0; done < changes.row_bytes;) {
      const int64_t offset = changes.RangeOf(row).offset + done;
      const int64_t chunk = offset / kChunkBytes;
      // Half a chunk at most, so that it fits a piece together with its Range.
      const int64_t bytes =
          std::min({changes.row_bytes - done, kChunkBytes - offset % kChunkBytes, kChunkBytes / 2});
      ScatteredRuns& runs = open[chunk];
      if (runs.payload_bytes + kRangeBytes + bytes > kChunkBytes) {
        pieces.push_back(PieceOf(chunk, std::exchange(runs, {}), changes.rows));
      }
      runs.ranges.push_back(
          {static_cast<uint32_t>(offset % kChunkBytes), static_cast<uint32_t>(bytes)});
      runs.sources.push_back(row * changes.row_bytes + done);
      runs.payload_bytes += kRangeBytes + bytes;
      done += bytes;
    }
  }
  for (auto& [chunk, runs] : open) pieces.push_back(PieceOf(chunk, std::move(runs), changes.rows));
  return pieces;
}

}  // namespace halfpipe::durable
