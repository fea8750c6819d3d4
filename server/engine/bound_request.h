// A request bound to its plan and to one snapshot of the resident tensors, with the memory it
// holds.
#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "kernels/compiler/expand/compile.h"
#include "kernels/compiler/planner/storing.h"
#include "kernels/runtime/device.h"
#include "server/engine/pending_writes.h"
#include "server/engine/request.h"
#include "server/memory/memory_budget.h"
#include "server/store/locks/storage_locks.h"
#include "server/store/tensor_store.h"

namespace halfpipe {

// A request, and a reservation for its own size, including the tensors sent with it.
struct ChargedRequest {
  Reservation charge;
  Request request;
};
// Validates all that does not depend on the program, and reserves the request's size.
absl::StatusOr<ChargedRequest> Charge(Request request, const TensorStore& store,
                                      MemoryBudget& budget);
// Makes a request with a `read_prefix` into a program that returns those tensors of `snapshot`,
// charges for its new size, and returns their storages. It must be bound to the same snapshot.
absl::StatusOr<StorageLocks::Storages> ExpandPrefix(ChargedRequest& charged,
                                                    const Snapshot& snapshot, MemoryBudget& budget);
// The name that the caller knows one of the plan's outputs by.
const std::string& ReplyName(const Request& request, const Plan::Output& output);
// Whether TypesOfInputs() would find every resident tensor.
bool HasResidentInputs(const Request& request, const Snapshot& snapshot);
absl::StatusOr<InputTypes> TypesOfInputs(const Request& request, const Snapshot& snapshot);
Storing StoringOf(const Request& request);
// Drops from `storing` each output for which `plan` has a patch, but which is not stored over its
// table. That output is a copy, which a plan makes faster than a commit. Returns whether there was
// one, and so whether the request needs another plan.
bool DropPatchesOfCopies(const Request& request, const Plan& plan, Storing& storing);

// Not thread-safe: its owner calls one non-const method at a time.
class BoundRequest {
 public:
  // An input, or a resident tensor that the program names.
  struct Operand {
    TensorType type;
    TensorHandle handle;                             // null until Allocate() if it arrives later
    std::shared_ptr<const ResidentTensor> resident;  // null unless it is resident
    // Set only for an evictable tensor, whose entry does not keep its elements alive.
    std::shared_ptr<const TensorCharge> eviction_guard;
    bool arrives_later = false;
    int argument = -1;  // its index in Job::arguments, or -1 if the program does not read it
    // How many elements have arrived. Any thread may read and write it.
    std::atomic<int64_t> arrived = 0;

    bool complete() const { return arrived == type.elements(); }
    const std::shared_ptr<const TensorCharge>& resident_charge() const {
      return resident->is_evictable() ? eviction_guard : resident->pinned()->charge;
    }
  };
  // A tensor to store: one of the plan's outputs, or else an input.
  struct Store {
    std::string name;
    int output = -1;
    const Operand* input = nullptr;
    // The resident tensor that the output begins with, if the job computes only the rest.
    const Operand* prefix = nullptr;
    // The resident tensor that has this name now, if the call reads it.
    const ResidentTensor* replaced = nullptr;
    int patch = -1;  // as in Plan::Output

    bool replaces_prefix() const { return prefix != nullptr && prefix->resident.get() == replaced; }
  };

  // `plan` must be for the request and `snapshot`.
  static absl::StatusOr<std::shared_ptr<BoundRequest>> Bind(ChargedRequest charged,
                                                            std::shared_ptr<const Plan> plan,
                                                            const Snapshot& snapshot);
  // Gives the request back, to be bound again, with the inputs that were streamed in now part of
  // it. They must all have arrived, unless Allocate() was never called. Nothing else may be called
  // afterwards.
  ChargedRequest Unbind(MemoryBudget& budget);

  const Request& request() const { return request_; }
  const Job& job() const { return job_; }
  const std::vector<Store>& stores() const { return stores_; }
  // Whether it replaces a tensor that it reads, so that running it twice is not the same as once.
  bool is_update() const;
  std::vector<std::string> StoredNames() const;
  absl::Duration ttl() const { return request_.ttl.value_or(absl::InfiniteDuration()); }
  // Whether a copy on a GPU is not enough. A tensor with no ttl must survive the loss of the GPU,
  // and versions are joined on the host.
  bool NeedsOnHost(const Store& store) const { return !request_.ttl || store.prefix != nullptr; }
  // Whether an input is stored as it is, with no ttl.
  bool StoresForGood(const Operand& input) const;
  // Whether the job may have to wait for the client to send or to read, and whether to read.
  bool waits_for_client() const;
  bool streams_elements() const;
  const TensorType& TypeOf(const Store& store) const;
  // Whether the job holds this output of the plan whole, rather than streaming it.
  bool keeps(int output) const;
  // The plan's outputs that hold what the job computes for a store.
  static std::vector<int> OutputsOf(const Store& store);
  // The program's outputs that are not stored.
  const std::vector<int>& returned() const { return returned_; }
  std::map<std::string, Operand>& inputs() { return inputs_; }

  // The resident storages whose elements the job or the commit may read.
  StorageLocks::Storages StoragesRead() const;
  // Those that the commit reads, or goes on sharing under a new name. Unless `with_replaced`, it
  // leaves out one that is only the prefix of its own new version: CheckCurrent() vouches for that.
  StorageLocks::Storages StoragesStored(bool with_replaced) const;
  // Keeps the resident tensors that the call returns from being overwritten until its reply has
  // gone. The caller must hold them.
  void LockReturned(StorageLocks& locks);

  // The host memory that the call needs on top of the request's, given its device's estimate.
  int64_t BytesNeeded(const Device::Estimate& estimate, bool on_host) const;
  // Grows the reservation, if necessary, to `bytes` on top of the request's.
  absl::Status Reserve(MemoryBudget& budget, int64_t bytes);
  // Allocates the inputs that arrive later, and returns the non-empty ones by name.
  absl::StatusOr<std::map<std::string, Tensor>> Allocate();

  // Returns `tensor` with the call's reservation attached, and the charge of any resident tensor
  // that the call returns. So whatever memory it lies in stays charged while it is in use.
  Tensor KeepingCharged(Tensor tensor) const;

  // A kept output on the host. If it is a weight that is still interleaved, because another call
  // was reading it, the copy is reserved from `budget`.
  absl::StatusOr<Tensor> Download(const TensorHandle& output, MemoryBudget& budget);

  // DATA_LOSS that names a resident argument whose only copy is lost, or else OK.
  absl::Status FindLostTensor() const;
  absl::Status CheckInputsArrived() const;
  // ABORTED if a tensor that the call read and would replace has changed.
  absl::Status CheckCurrent(TensorStore& store) const;
  // Moves the stored tensors' part of the reservation to them. `results` has a handle for each
  // output that the job keeps. An append or a patch that must copy its prefix reserves more from
  // `budget`.
  absl::StatusOr<PendingWrites> MakeWrites(const std::vector<TensorHandle>& results,
                                           MemoryBudget& budget, StorageLocks& locks);

 private:
  // What must outlive the tensors that are handed to the adapter.
  struct Charges {
    Reservation call;
    std::vector<ChargedTensor> returned;
    std::list<StorageLocks::Lock> locks;  // of `returned`
  };

  absl::Status BindInputs(const Snapshot& snapshot);
  absl::Status BindArguments(const Snapshot& snapshot);
  absl::Status BindStores();
  absl::Status BindUpdates(const Snapshot& snapshot);
  absl::Status CheckInputsUsed() const;
  // Calls `visit` with each input and binding that is resident.
  void ForEachResident(absl::FunctionRef<void(const Operand&)> visit) const;
  const Operand& Argument(int index) const;
  // Null unless the buffer is a binding.
  const Operand* OperandIn(BufferId buffer) const;
  // The operand, or else the buffer, that holds an output's elements after any prefix.
  const void* MemoryOf(int output) const;
  // Moves the part of the reservation that is for a tensor to it, unless it is resident.
  ChargedTensor TakeWhole(const Store& store, TensorHandle handle);
  absl::StatusOr<PendingWrites::Source> Join(const Store& store, const TensorHandle& tail,
                                             MemoryBudget& budget);
  absl::StatusOr<PendingWrites::Source> BeginPatch(const Store& store,
                                                   const std::vector<TensorHandle>& results,
                                                   MemoryBudget& budget) const;
  // Calls `visit` with each resident tensor that `store` is made from, besides its prefix.
  void ForEachSourceOf(const Store& store, absl::FunctionRef<void(const Operand&)> visit) const;
  // Whether the call's reply, or another of its stores, needs the prefix of `store` as it is.
  bool KeepsOldVersion(const Store& store) const;
  void LockForReply(StorageLocks& locks, const ChargedTensor& tensor);

  const std::shared_ptr<Charges> charges_ = std::make_shared<Charges>();
  Request request_;
  int64_t reserved_bytes_ = 0;  // on top of the request's
  Job job_;
  std::map<std::string, Operand> inputs_;
  std::vector<Operand> residents_;  // by binding; those of inputs are unused
  std::vector<Store> stores_;
  std::vector<int> returned_;
};

}  // namespace halfpipe
