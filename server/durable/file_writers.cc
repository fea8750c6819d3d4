#include "server/durable/file_writers.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "server/durable/new_pieces.h"

namespace halfpipe::durable {

FileWriters::FileWriters(DataDirectory& directory) : directory_(directory) {
  // They mostly wait. With several, the disk takes one file while another's sync is under way.
  constexpr int kThreads = 4;
  for (int index = 0; index < kThreads; ++index) threads_.emplace_back([this] { Work(); });
}

FileWriters::~FileWriters() {
  const MutexLock lock(mutex_);
  is_stopping_ = true;
  has_work_.NotifyAll();
}

void FileWriters::Start(const std::shared_ptr<Progress>& progress, const Slot& slot,
                        const NewPiece& piece) {
  if (!progress->files.try_emplace(slot).second) return;
  ++progress->unwritten;
  progress->last_turn = std::max(progress->last_turn, turn_) + 1;
  jobs_.emplace(progress->last_turn, Job{progress, slot, piece});
  has_work_.NotifyOne();
}

void FileWriters::Work() {
  pthread_setname_np(pthread_self(), "hp-files");
  while (true) {
    MutexLock lock(mutex_);
    while (jobs_.empty() && !is_stopping_) has_work_.Wait(mutex_);
    if (jobs_.empty()) return;
    turn_ = jobs_.begin()->first;
    Job job = std::move(jobs_.extract(jobs_.begin()).mapped());
    Progress& progress = *job.progress;
    absl::Status status = progress.status;
    const std::function<absl::Status()> wanted = progress.wanted;
    lock.Unlock();

    if (status.ok() && wanted) status = wanted();
    absl::StatusOr<std::shared_ptr<NewFile>> file =
        status.ok() ? directory_.WriteFile(job.piece) : status;
    job.piece = {};  // lets go of the tensor's memory

    lock.Lock();
    progress.status.Update(file.status());
    if (file.ok()) progress.files[job.slot] = *std::move(file);
    if (--progress.unwritten > 0 || !progress.done) continue;
    status = progress.status;
    const auto done = std::exchange(progress.done, nullptr);
    progress.wanted = nullptr;
    lock.Unlock();
    job.progress = nullptr;
    done(status);
  }
}

Draft::~Draft() {
  std::vector<NewPiece> dropped;  // freed outside the lock
  const MutexLock lock(writers_.mutex_);
  if (progress_->unwritten == 0) return;
  std::erase_if(writers_.jobs_, [&](const auto& entry) {
    if (entry.second.progress != progress_) return false;
    dropped.push_back(entry.second.piece);
    return true;
  });
}

void Draft::WriteEarly(const TensorHandle& tensor, int64_t bytes) {
  Storage* const storage = tensor.storage().get();
  const int64_t end = bytes - bytes % kChunkBytes;
  int64_t& begin = early_bytes_[storage];
  if (begin >= end) return;
  const std::vector<NewPiece> pieces = PiecesOfRun(*storage->OnHost(), begin, end);
  begin = end;
  const MutexLock lock(writers_.mutex_);
  for (const NewPiece& piece : pieces) {
    writers_.Start(progress_, {storage, piece.offset, piece.bytes, 0}, piece);
  }
}

bool Draft::Provide(DataDirectory::Change& change) {
  bool is_complete = true;
  const MutexLock lock(writers_.mutex_);
  for (DataDirectory::Write& write : change.writes) {
    int64_t scattered = 0;
    for (NewPiece& piece : write.pieces) {
      const FileWriters::Slot slot{write.key, piece.offset, piece.bytes,
                                   piece.ranges > 0 ? ++scattered : 0};
      if (!piece.needs_file()) continue;
      writers_.Start(progress_, slot, piece);
      piece.file = progress_->files.at(slot);
      is_complete = is_complete && piece.file != nullptr;
    }
  }
  return is_complete;
}

void Draft::WhenWritten(std::function<absl::Status()> wanted,
                        std::function<void(absl::Status)> done) {
  MutexLock lock(writers_.mutex_);
  if (progress_->unwritten > 0) {
    progress_->wanted = std::move(wanted);
    progress_->done = std::move(done);
    return;
  }
  const absl::Status status = progress_->status;
  lock.Unlock();
  done(status);
}

}  // namespace halfpipe::durable
