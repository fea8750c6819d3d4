#include "server/engine/pending_writes.h"

#include "kernels/base/check.h"

namespace halfpipe {

size_t PendingWrites::AddSource(Source source) {
  sources_.push_back(std::move(source));
  return sources_.size() - 1;
}

void PendingWrites::AddWrite(TensorStore::Write write, size_t source, TensorType type) {
  entries_.push_back({std::move(write), source, std::move(type)});
}

std::vector<Patch*> PendingWrites::PatchesInPlace() {
  std::vector<Patch*> patches;
  for (Source& source : sources_) {
    auto* const patch = std::get_if<Patch>(&source);
    if (patch != nullptr && patch->is_in_place()) patches.push_back(patch);
  }
  return patches;
}

int64_t PendingWrites::BytesLeftIn(const Source& source) const {
  if (const auto* append = std::get_if<Append>(&source)) return append->bytes_left();
  const auto* patch = std::get_if<Patch>(&source);
  return patch != nullptr && patch->is_in_place() == is_finished_ ? patch->bytes_left() : 0;
}

int64_t PendingWrites::bytes_left() const {
  int64_t bytes = 0;
  for (const Source& source : sources_) bytes += BytesLeftIn(source);
  return bytes;
}

void PendingWrites::CopySome(int64_t most_bytes) {
  for (Source& source : sources_) {
    if (most_bytes <= 0) return;
    if (BytesLeftIn(source) == 0) continue;
    auto* const append = std::get_if<Append>(&source);
    most_bytes -= append != nullptr ? append->CopySome(most_bytes)
                                    : std::get<Patch>(source).CopySome(most_bytes);
  }
}

std::vector<TensorStore::Write> PendingWrites::Finish() {
  HP_DCHECK(!is_finished_ && bytes_left() == 0);
  std::vector<Source> in_place;
  for (Source& source : sources_) {
    if (auto* const append = std::get_if<Append>(&source)) {
      source = std::move(*append).Finish();
    } else if (auto* const patch = std::get_if<Patch>(&source)) {
      if (patch->is_in_place()) {
        source = std::get<Patch>(in_place.emplace_back(std::move(*patch))).TakeResult();
      } else {
        source = patch->TakeResult();
      }
    }
  }
  std::vector<TensorStore::Write> writes;
  writes.reserve(entries_.size());
  for (Entry& entry : entries_) {
    entry.write.tensor =
        std::get<ChargedTensor>(sources_[entry.source]).Prefix(std::move(entry.type));
    writes.push_back(std::move(entry.write));
  }
  entries_.clear();
  sources_ = std::move(in_place);
  is_finished_ = true;
  return writes;
}

double CopyTask::seconds() const {
  constexpr double kCopyBytesPerSecond = 3e9;  // into pages that are touched for the first time
  return static_cast<double>(writes_.bytes_left()) / kCopyBytesPerSecond;
}

TileResult CopyTask::RunTile(int /*worker*/) {
  if (writes_.bytes_left() == 0 || !status().ok()) return TileResult::kFinished;
  writes_.CopySome(kTileBytes);
  return TileResult::kRan;
}

}  // namespace halfpipe
