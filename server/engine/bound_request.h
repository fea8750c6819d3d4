// A request bound to its plan and to one snapshot of the resident tensors, with the memory it
// holds.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/compiler/expand/compile.h"
#include "kernels/runtime/device.h"
#include "server/engine/request.h"
#include "server/memory/memory_budget.h"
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
// Whether TypesOfInputs() would find every resident tensor.
bool HasResidentInputs(const Request& request, const Snapshot& snapshot);
absl::StatusOr<InputTypes> TypesOfInputs(const Request& request, const Snapshot& snapshot);

// Not thread-safe: its owner calls one non-const method at a time.
class BoundRequest {
 public:
  // An input, or a resident tensor that the program names.
  struct Operand {
    TensorType type;
    TensorHandle handle;  // null until Allocate() if it arrives later
    // Both are null unless it is resident.
    std::shared_ptr<const ResidentTensor> resident;
    std::shared_ptr<const Reservation> resident_charge;
    bool arrives_later = false;
    int argument = -1;  // its index in Job::arguments, or -1 if the program does not read it
    // How many elements have arrived. Any thread may read and write it.
    std::atomic<int64_t> arrived = 0;

    bool complete() const { return arrived == type.elements(); }
  };
  // A tensor to store: one of the plan's outputs, or else an input.
  struct Store {
    std::string name;
    int output = -1;
    const Operand* input = nullptr;
    // The resident tensor that has this name now, if the call reads it.
    const ResidentTensor* replaced = nullptr;
  };

  // `plan` must be for `request` and `snapshot`. `charge` is the request's.
  static absl::StatusOr<std::shared_ptr<BoundRequest>> Bind(const Request& request,
                                                            std::shared_ptr<const Plan> plan,
                                                            const Snapshot& snapshot,
                                                            Reservation charge);

  const Job& job() const { return job_; }
  const std::vector<Store>& stores() const { return stores_; }
  // Whether it replaces a tensor that it reads, so that running it twice is not the same as once.
  bool is_update() const;
  // Whether the stored tensors have no ttl, and so must survive the loss of a GPU.
  bool stores_permanently() const { return ttl_ == absl::InfiniteDuration(); }
  const TensorType& TypeOf(const Store& store) const;
  // Whether the job holds this output of the plan whole, rather than streaming it.
  bool keeps(int output) const;
  // The plan's outputs that are not stored.
  const std::vector<int>& returned() const { return returned_; }
  std::map<std::string, Operand>& inputs() { return inputs_; }

  // The host memory that the call needs on top of the request's, given its device's estimate.
  int64_t BytesNeeded(const Device::Estimate& estimate, bool on_host) const;
  // Grows the reservation, if necessary, to `bytes` on top of the request's.
  absl::Status Reserve(MemoryBudget& budget, int64_t bytes);
  // Allocates the inputs that arrive later, and returns the non-empty ones by name.
  absl::StatusOr<std::map<std::string, Tensor>> Allocate();

  // DATA_LOSS that names a resident argument whose only copy is lost, or else OK.
  absl::Status FindLostTensor() const;
  // Stores all the tensors or none, and moves their part of the reservation to the store.
  // `results` has a handle for each output that the job keeps.
  absl::Status Commit(const std::vector<TensorHandle>& results, TensorStore& store);

 private:
  absl::Status BindInputs(const Request& request, const Snapshot& snapshot);
  absl::Status BindArguments(const Snapshot& snapshot);
  absl::Status BindStores(const Request& request);
  absl::Status BindUpdates();
  absl::Status CheckInputsUsed(const Request& request) const;
  const Operand& Argument(int index) const;

  Reservation charge_;
  int64_t reserved_bytes_ = 0;  // on top of the request's
  Job job_;
  std::map<std::string, Operand> inputs_;
  std::map<std::string, Operand> residents_;
  std::vector<Store> stores_;
  std::vector<int> returned_;
  absl::Duration ttl_;
};

}  // namespace halfpipe
