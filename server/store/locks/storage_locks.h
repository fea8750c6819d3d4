// Keeps a call that overwrites rows apart from the calls that read them.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <vector>

#include "kernels/base/mutex.h"

namespace halfpipe {

class Storage;

// Readers-writer locks on storages, for which no thread blocks. A lock asks for all its storages at
// once, and waits only for earlier locks, so there is neither deadlock nor starvation. While nobody
// writes, a call pays for one list entry, however many tensors it reads. Thread-safe.
class StorageLocks {
 public:
  using Storages = std::vector<const Storage*>;
  enum class Mode : uint8_t { kRead, kWrite };

  // Every storage, including those not yet made. A reader that is granted these can take a snapshot
  // to learn which ones it needs, and then ask for just those without losing its place.
  static Storages Everything() { return {nullptr}; }

  // It starts with no storage. One thread at a time calls its methods.
  class Lock {
   public:
    // Locks with the same `owner` do not wait for each other. Writers do not wait for writers,
    // since the WriteQueue orders those.
    Lock(StorageLocks& locks, Mode mode, const void* owner)
        : locks_(locks), mode_(mode), owner_(owner) {}
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() { Release(); }

    // Asks for `storages` in place of those that it had. It keeps its place in line if it had them
    // all, and otherwise goes to the end. Returns whether it did the former.
    bool Request(Storages storages);
    // For a reader whose job has ended, and which now holds `storages` for as long as its client
    // likes. It goes to the front of the line, so it must know that nobody is writing them.
    void Retain(Storages storages);
    void Release() { Retain({}); }
    // For a reader: `stalls` tells whether it is waiting for its client. Any thread may call that,
    // with no lock held.
    void SetStallCheck(std::function<bool()> stalls);

    // Once true, it stays so until the next Request().
    bool is_granted() const;
    // Calls `notify` once it is granted, as WriteQueue::Place::OnTurn() does.
    void OnGranted(std::function<void()> notify);
    // For a writer: whether it waits for a reader of `storage` that is waiting for its client.
    bool WaitsForStalledReader(const Storage* storage) const;

   private:
    friend class StorageLocks;
    using Line = std::list<Lock*>;

    bool WaitsFor(const Lock& other) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(locks_.mutex_);
    bool IsGranted() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(locks_.mutex_);
    Line& own_line() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(locks_.mutex_);
    Line& other_line() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(locks_.mutex_);
    // Takes a new ticket unless one is given, and notifies the locks that this lets through.
    void Change(Storages storages, std::optional<uint64_t> ticket);

    StorageLocks& locks_;
    const Mode mode_;
    const void* const owner_;
    // Only the lock's own thread writes these, under the mutex.
    Storages storages_;
    uint64_t ticket_ = 0;  // 0 if the storages are retained
    std::function<bool()> stalls_;
    Line::iterator position_;  // unless it has no storage
    std::function<void()> notify_ ABSL_GUARDED_BY(locks_.mutex_);
  };

  // How often a writer has let go of its storages. A snapshot that was taken before this changed
  // may name versions that have been overwritten since.
  uint64_t writes() const { return writes_; }

 private:
  mutable Mutex mutex_{Mutex::Waiting::kSpinFirst};
  Lock::Line readers_ ABSL_GUARDED_BY(mutex_);
  Lock::Line writers_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_ticket_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<uint64_t> writes_ = 0;
};

}  // namespace halfpipe
