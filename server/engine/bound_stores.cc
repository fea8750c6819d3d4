// The part of BoundRequest that turns its results into writes, and lists what it must lock.
#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "server/engine/bound_request.h"

namespace halfpipe {

std::vector<int> BoundRequest::OutputsOf(const Store& store) {
  if (store.input != nullptr) return {};
  if (store.patch >= 0) return {store.patch, store.patch + 1};
  return {store.output};
}

void BoundRequest::ForEachSourceOf(const Store& store,
                                   absl::FunctionRef<void(const Operand&)> visit) const {
  if (store.input != nullptr && store.input->resident) visit(*store.input);
  for (const int output : OutputsOf(store)) {
    const Operand* operand = OperandIn(job_.plan->outputs[output].buffer);
    if (operand != nullptr && operand->resident) visit(*operand);
  }
}

bool BoundRequest::StoresForGood(const Operand& input) const {
  const auto is_of_input = [&](const Store& store) {
    if (store.input != nullptr) return store.input == &input;
    return store.prefix == nullptr && OperandIn(job_.plan->outputs[store.output].buffer) == &input;
  };
  return ttl() == absl::InfiniteDuration() && std::ranges::any_of(stores_, is_of_input);
}

StorageLocks::Storages BoundRequest::StoragesRead() const {
  StorageLocks::Storages storages = StoragesStored(/*with_replaced=*/false);
  for (size_t index = 0; index < job_.arguments.size(); ++index) {
    const Job::Argument& argument = job_.arguments[index];
    const Buffer& buffer = job_.plan->buffers[index];
    if (argument.resident && (!buffer.reads.empty() || buffer.is_output)) {
      storages.push_back(argument.handle.storage().get());
    }
  }
  return storages;
}

StorageLocks::Storages BoundRequest::StoragesStored(bool with_replaced) const {
  StorageLocks::Storages storages;
  const auto add = [&](const Operand& operand) {
    storages.push_back(operand.handle.storage().get());
  };
  for (const Store& store : stores_) {
    ForEachSourceOf(store, add);
    if (store.prefix != nullptr && (with_replaced || !store.replaces_prefix())) add(*store.prefix);
  }
  return storages;
}

void BoundRequest::LockForReply(StorageLocks& locks, const ChargedTensor& tensor) {
  if (tensor.charge->rows() == nullptr) return;  // Its memory is never overwritten.
  charges_->locks.emplace_back(locks, StorageLocks::Mode::kRead, /*owner=*/nullptr)
      .Retain({tensor.handle.storage().get()});
}

void BoundRequest::LockReturned(StorageLocks& locks) {
  for (const ChargedTensor& tensor : charges_->returned) LockForReply(locks, tensor);
}

absl::Status BoundRequest::CheckCurrent(TensorStore& store) const {
  for (const Store& each : stores_) {
    if (each.replaced == nullptr) continue;
    HP_RETURN_IF_ERROR(store.CheckVersion(each.name, each.replaced->version()));
  }
  return absl::OkStatus();
}

ChargedTensor BoundRequest::TakeWhole(const Store& store, TensorHandle handle) {
  const BufferId buffer = store.input ? kNoBuffer : job_.plan->outputs[store.output].buffer;
  const Operand* operand = store.input ? store.input : OperandIn(buffer);
  if (operand != nullptr && operand->resident) return {operand->resident_charge(), operand->handle};
  Reservation charge = charges_->call.Split(handle.type().bytes());
  // A literal's memory is the plan's.
  if (operand == nullptr && job_.plan->buffers[buffer].role == Buffer::Role::kLiteral) {
    return ChargedTensor::Borrow(std::move(handle), std::move(charge));
  }
  return ChargedTensor::Adopt(std::move(handle), std::move(charge));
}

absl::StatusOr<PendingWrites::Source> BoundRequest::Join(const Store& store,
                                                         const TensorHandle& tail,
                                                         MemoryBudget& budget) {
  HP_DCHECK(store.prefix->resident != nullptr);
  const ChargedTensor base{store.prefix->resident_charge(), store.prefix->handle};
  if (tail.type().elements() == 0) return base.Prefix(TypeOf(store));
  return Append::Begin(base, tail, TypeOf(store), charges_->call.Split(tail.type().bytes()),
                       budget);
}

bool BoundRequest::KeepsOldVersion(const Store& store) const {
  bool keeps = !store.replaces_prefix();
  const auto note = [&](const auto& tensor) {
    keeps = keeps || tensor.handle.storage() == store.prefix->handle.storage();
  };
  std::ranges::for_each(charges_->returned, note);
  for (const Store& other : stores_) {
    ForEachSourceOf(other, note);
    // Another patch makes its copy before any row is overwritten.
    if (other.prefix != nullptr && other.patch < 0) note(*other.prefix);
  }
  return keeps;
}

absl::StatusOr<PendingWrites::Source> BoundRequest::BeginPatch(
    const Store& store, const std::vector<TensorHandle>& results, MemoryBudget& budget) const {
  const ChargedTensor table{store.prefix->resident_charge(), store.prefix->handle};
  HP_ASSIGN_OR_RETURN(ChangedRows changes,
                      ChangedRows::Of(results[store.patch], results[store.patch + 1]));
  HP_ASSIGN_OR_RETURN(Patch patch, Patch::Begin(table, std::move(changes)));
  if (table.charge->rows() == nullptr) {
    HP_RETURN_IF_ERROR(patch.Fork(budget, "it is a constant of a program"));
  } else if (KeepsOldVersion(store)) {
    HP_RETURN_IF_ERROR(patch.Fork(budget, "the call also returns or stores the old rows"));
  }
  return patch;
}

absl::StatusOr<PendingWrites> BoundRequest::MakeWrites(const std::vector<TensorHandle>& results,
                                                       MemoryBudget& budget, StorageLocks& locks) {
  HP_DCHECK(results.size() == job_.plan->outputs.size());
  // The reply and the patches go on reading these after the commit.
  std::set<const void*> still_read;
  for (const int output : returned_) still_read.insert(MemoryOf(output));
  for (const Store& each : stores_) {
    if (each.patch >= 0) still_read.insert({MemoryOf(each.patch), MemoryOf(each.patch + 1)});
  }

  // Stored tensors with the same prefix and the same memory after it share one source.
  std::map<std::tuple<const Operand*, int64_t, const void*>, size_t> sources;
  PendingWrites writes;
  for (const Store& each : stores_) {
    const int64_t prefix_elements =
        each.prefix ? job_.plan->outputs[each.output].prefix_elements : 0;
    const Operand* prefix = prefix_elements > 0 ? each.prefix : nullptr;
    const void* memory = each.input ? each.input : MemoryOf(each.output);
    if (each.patch >= 0) memory = &each;
    const auto [source, is_new] = sources.try_emplace({prefix, prefix_elements, memory});
    if (each.patch >= 0) {
      HP_ASSIGN_OR_RETURN(PendingWrites::Source patch, BeginPatch(each, results, budget));
      source->second = writes.AddSource(std::move(patch));
    } else if (is_new && prefix != nullptr) {
      HP_ASSIGN_OR_RETURN(PendingWrites::Source joined, Join(each, results[each.output], budget));
      source->second = writes.AddSource(std::move(joined));
    } else if (is_new) {
      ChargedTensor whole = TakeWhole(each, each.input ? each.input->handle : results[each.output]);
      // A later call could otherwise shorten or overwrite the tensor meanwhile.
      if (still_read.contains(memory)) LockForReply(locks, charges_->returned.emplace_back(whole));
      source->second = writes.AddSource(std::move(whole));
    }
    TensorStore::Write write{
        .name = each.name,
        .overhead = charges_->call.Split(ResidentTensor::OverheadBytes(each.name, TypeOf(each)))};
    if (each.replaced != nullptr) write.expected_version = each.replaced->version();
    writes.AddWrite(std::move(write), source->second, TypeOf(each));
  }
  return writes;
}

}  // namespace halfpipe
