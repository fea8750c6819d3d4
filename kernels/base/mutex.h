// std::mutex with the annotations that Clang's thread safety analysis needs. Mark all that a mutex
// protects with ABSL_GUARDED_BY, and functions with ABSL_EXCLUSIVE_LOCKS_REQUIRED or
// ABSL_UNLOCK_FUNCTION; scripts/lint then checks every access.
//
// absl::Mutex is annotated too, but ThreadSanitizer cannot see into Debian's build of it.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "absl/base/thread_annotations.h"

// The analysis restores a scoped unlock only if it knows the lock's mode, which Abseil's
// ABSL_UNLOCK_FUNCTION leaves open.
#if __has_attribute(release_capability)
#define HP_RELEASES_EXCLUSIVE(mutex) __attribute__((release_capability(mutex)))
#else
#define HP_RELEASES_EXCLUSIVE(mutex)
#endif

namespace halfpipe {

// One iteration's wait in a spin loop.
inline void CpuRelax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

class ABSL_LOCKABLE Mutex {
 public:
  // A contended std::mutex sleeps at once, and waking takes tens of microseconds. So a mutex that
  // workers take for each tile, and hold only briefly, spins for a few microseconds first.
  enum class Waiting : uint8_t { kSleep, kSpinFirst };

  Mutex() = default;
  explicit Mutex(Waiting waiting) : waiting_(waiting) {}

  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    constexpr int kSpins = 256;
    for (int i = 0; waiting_ == Waiting::kSpinFirst && i < kSpins; ++i, CpuRelax()) {
      if (mutex_.try_lock()) return;
    }
    mutex_.lock();
  }
  void Unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }
  bool TryLock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) { return mutex_.try_lock(); }

  // Tells the analysis that the mutex is held where it cannot work that out: in a lambda, or when
  // two expressions name the same mutex. It checks nothing at run time.
  void AssumeHeld() const ABSL_ASSERT_EXCLUSIVE_LOCK() {}

 private:
  friend class CondVar;

  std::mutex mutex_;
  const Waiting waiting_ = Waiting::kSleep;
};

// Holds a mutex until the end of the scope, or until Unlock().
class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex_.Lock();
  }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() {
    if (held_) mutex_.Unlock();
  }

  void Unlock() ABSL_UNLOCK_FUNCTION() {
    held_ = false;
    mutex_.Unlock();
  }
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() {
    mutex_.Lock();
    held_ = true;
  }

 private:
  Mutex& mutex_;
  bool held_ = true;
};

// The reverse: releases a mutex that the caller holds, and takes it again at the end of the scope.
class ABSL_SCOPED_LOCKABLE MutexUnlock {
 public:
  explicit MutexUnlock(Mutex& mutex) HP_RELEASES_EXCLUSIVE(mutex) : mutex_(mutex) {
    mutex_.Unlock();
  }
  MutexUnlock(const MutexUnlock&) = delete;
  MutexUnlock& operator=(const MutexUnlock&) = delete;
  ~MutexUnlock() ABSL_UNLOCK_FUNCTION() { mutex_.Lock(); }

 private:
  Mutex& mutex_;
};

// Waits may end spuriously, so call them in a loop that tests the condition. They take no
// predicate, because the analysis does not know that a lambda runs under the lock.
class CondVar {
 public:
  void Wait(Mutex& mutex) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    condition_.wait(lock);
    lock.release();
  }

  // Returns false if the deadline has passed.
  template <typename Clock, typename Duration>
  bool WaitUntil(Mutex& mutex, std::chrono::time_point<Clock, Duration> deadline)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    std::unique_lock lock(mutex.mutex_, std::adopt_lock);
    const std::cv_status status = condition_.wait_until(lock, deadline);
    lock.release();
    return status == std::cv_status::no_timeout;
  }

  void NotifyOne() { condition_.notify_one(); }
  void NotifyAll() { condition_.notify_all(); }

 private:
  std::condition_variable condition_;
};

}  // namespace halfpipe
