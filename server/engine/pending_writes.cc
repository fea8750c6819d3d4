#include "server/engine/pending_writes.h"

#include "kernels/base/check.h"

namespace halfpipe {

size_t PendingWrites::AddSource(Source source) {
  if (const auto* append = std::get_if<Append>(&source)) bytes_left_ += append->bytes_left();
  sources_.push_back(std::move(source));
  return sources_.size() - 1;
}

void PendingWrites::AddWrite(TensorStore::Write write, size_t source, TensorType type) {
  entries_.push_back({std::move(write), source, std::move(type)});
}

void PendingWrites::CopySome(int64_t most_bytes) {
  for (; next_source_ < sources_.size(); ++next_source_) {
    auto* const append = std::get_if<Append>(&sources_[next_source_]);
    if (append == nullptr) continue;
    const int64_t copied = append->CopySome(most_bytes);
    most_bytes -= copied;
    bytes_left_ -= copied;
    if (append->bytes_left() > 0) return;
  }
}

std::vector<TensorStore::Write> PendingWrites::Finish() && {
  HP_DCHECK(bytes_left_ == 0);
  std::vector<TensorStore::Write> writes;
  writes.reserve(entries_.size());
  for (Entry& entry : entries_) {
    Source& source = sources_[entry.source];
    if (auto* const append = std::get_if<Append>(&source)) source = std::move(*append).Finish();
    entry.write.tensor = std::get<ChargedTensor>(source).Prefix(std::move(entry.type));
    writes.push_back(std::move(entry.write));
  }
  sources_.clear();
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
