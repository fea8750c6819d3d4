// One GPU's context, health and memory.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/base/mutex.h"
#include "kernels/cuda/driver/driver.h"
#include "kernels/cuda/kernel/abi.h"

namespace halfpipe::cuda {

using kernel::Word;

struct Properties {
  std::string name;  // "cuda:N"
  std::string model;
  int architecture = 0;  // 90 for sm_90
  int multiprocessors = 0;
  int l2_bytes = 0;
  int block_shared_bytes = 0;  // the most shared memory of one thread block
  double cycles_per_second = 0;
  double memory_bytes_per_second = 0;
  int64_t memory_limit_bytes = 0;
};

// The alignment of the driver's allocations, which parts of them keep.
inline constexpr int64_t kMemoryAlignment = 256;

// Where a DeviceMemory goes back to.
class MemoryOwner {
 public:
  virtual void TakeBack(Word address, int64_t bytes) = 0;

 protected:
  ~MemoryOwner() = default;
};

// GPU memory, aligned to kMemoryAlignment. It must not outlive its owner.
class DeviceMemory {
 public:
  DeviceMemory() = default;
  DeviceMemory(MemoryOwner& owner, Word address, int64_t bytes)
      : block_(std::bit_cast<void*>(address), Release{&owner, bytes}) {}

  // Both are 0 for an empty block.
  Word address() const { return std::bit_cast<Word>(block_.get()); }
  int64_t bytes() const { return block_ != nullptr ? block_.get_deleter().bytes : 0; }

  void SetOwner(MemoryOwner& owner) { block_.get_deleter().owner = &owner; }

 private:
  struct Release {
    MemoryOwner* owner;
    int64_t bytes;
    void operator()(void* block) const { owner->TakeBack(std::bit_cast<Word>(block), bytes); }
  };

  std::unique_ptr<void, Release> block_{nullptr, Release{}};
};

// Thread-safe.
class Context final : private MemoryOwner {
 public:
  // Makes the context current in this thread, as the driver's calls need.
  class Scope {
   public:
    explicit Scope(const Context& context);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const Driver& driver_;
    bool pushed_;
  };

  // `reclaim` frees some cached memory, or returns false if there is none.
  static absl::StatusOr<std::unique_ptr<Context>> Open(const Driver& driver, int ordinal,
                                                       std::function<bool()> reclaim);
  ~Context();

  const Driver& driver() const { return driver_; }
  const Properties& properties() const { return properties_; }
  int64_t used_bytes() const { return used_bytes_; }
  absl::Status health() const;

  // Converts the result of a driver call. A sticky error, which leaves the context unusable, marks
  // the GPU as lost.
  absl::Status Check(CUresult result, absl::string_view action);
  // The same for a synchronization. Any failure marks the GPU as lost, since it is then unknown
  // which work has run and which still may.
  absl::Status CheckWait(CUresult result);

  // Any stream may use the block immediately. All work on it must end before it is destroyed.
  absl::StatusOr<DeviceMemory> Allocate(int64_t bytes);
  // The same without a wait, so other streams may use the block only once `stream` has been waited
  // for. That wait must also come before the block is destroyed.
  absl::StatusOr<DeviceMemory> AllocateOn(CUstream stream, int64_t bytes);
  // Frees cached memory until `bytes` more could be allocated. Returns false if there is too
  // little.
  bool MakeRoom(int64_t bytes);
  // Frees a block once `stream` has done the work that is queued on it.
  void FreeOn(CUstream stream, Word address, int64_t bytes);

 private:
  Context(const Driver& driver, std::function<bool()> reclaim)
      : driver_(driver), reclaim_(std::move(reclaim)) {}

  void TakeBack(Word address, int64_t bytes) override { FreeOn(pool_stream_, address, bytes); }
  absl::Status ReadProperties();
  absl::Status CreatePool(int ordinal);
  absl::Status Lose(const absl::Status& cause);
  absl::StatusOr<CUdeviceptr> TryAllocate(CUstream stream, int64_t bytes);

  const Driver driver_;
  const std::function<bool()> reclaim_;
  Properties properties_;
  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  CUmemoryPool pool_ = nullptr;
  // Carries only allocations and frees, so synchronizing it is quick.
  CUstream pool_stream_ = nullptr;
  std::atomic<int64_t> used_bytes_ = 0;

  mutable Mutex health_mutex_;
  absl::Status health_ ABSL_GUARDED_BY(health_mutex_);
};

}  // namespace halfpipe::cuda
