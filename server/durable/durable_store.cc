#include "server/durable/durable_store.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "server/durable/new_pieces.h"

namespace halfpipe::durable {
namespace {

// The resident tensors that a deletion means.
absl::StatusOr<std::vector<std::string>> SelectErased(TensorStore& store,
                                                      const std::vector<std::string>& names,
                                                      const std::string& prefix) {
  const Snapshot snapshot = store.snapshot();
  std::vector<std::string> present;
  for (const absl::string_view name : snapshot.NamesAtOrUnder(prefix)) present.emplace_back(name);
  for (const std::string& name : names) {
    if (snapshot.Lookup(name) != nullptr) present.push_back(name);
  }
  for (const std::string& name : present) HP_RETURN_IF_ERROR(store.CheckWritable(name));
  return present;
}

// The size of each storage that --load has filled.
std::map<DataDirectory::Key, int64_t> LoadedBytes(TensorStore& store) {
  std::map<DataDirectory::Key, int64_t> sizes;
  store.snapshot().List("", "", [&](const ResidentTensor& resident) {
    if (resident.shareable_storage() != nullptr && !store.CheckWritable(resident.name()).ok()) {
      int64_t& bytes = sizes[resident.shareable_storage()];
      bytes = std::max(bytes, resident.type().bytes());
    }
    return true;
  });
  return sizes;
}

absl::Status Refusal(const absl::Status& failure) {
  if (!absl::IsResourceExhausted(failure) && !absl::IsUnavailable(failure)) return failure;
  return {failure.code(),
          absl::StrCat("the data directory refused the change: ", failure.message())};
}

}  // namespace

// A store, or else a deletion.
struct DurableStore::Operation {
  // Frees the tensors first, so that the next writer finds none of their versions in its way.
  void Finish() {
    change = {};
    const auto done = std::move(request.done);
    request = {};
    if (on_erased) return on_erased(status.ok() ? absl::StatusOr<int>(erased_count) : status);
    done(status);
  }

  Request request;

  std::vector<std::string> names;
  std::string prefix;
  Erased on_erased;
  int erased_count = 0;

  bool is_planned = false;
  DataDirectory::Change change;
  // For each write of `change`, how many bytes of its storage it expects on the disk.
  std::vector<int64_t> bases;
  absl::Status status;
};

DurableStore::DurableStore(DataDirectory& directory, MemoryBudget& budget, TensorStore& store,
                           std::function<void(const absl::Status&)> on_error)
    : directory_(directory),
      budget_(budget),
      store_(store),
      on_error_(std::move(on_error)),
      loaded_bytes_(LoadedBytes(store)) {}

DurableStore::~DurableStore() {
  const MutexLock lock(mutex_);
  is_stopping_ = true;
  has_work_.NotifyAll();
  stops_.NotifyAll();
}

bool DurableStore::NeedsDisk(const Snapshot& snapshot, const std::string& name) const {
  const std::shared_ptr<const ResidentTensor> resident = snapshot.Lookup(name);
  return (resident != nullptr && resident->expiry() == absl::InfiniteDuration()) ||
         claimed_.contains(name);
}

std::optional<absl::Status> DurableStore::CommitInMemory(std::vector<TensorStore::Write>& writes,
                                                         absl::Duration ttl) {
  if (ttl == absl::InfiniteDuration()) return std::nullopt;
  std::optional<Snapshot> before;  // frees the replaced tensors, outside the lock
  const MutexLock lock(mutex_);
  before = store_.snapshot();
  for (const TensorStore::Write& write : writes) {
    if (NeedsDisk(*before, write.name)) return std::nullopt;
  }
  return store_.Commit(std::move(writes), ttl);
}

void DurableStore::Commit(Request request) {
  auto operation = std::make_shared<Operation>();
  operation->request = std::move(request);
  Enqueue(std::move(operation));
}

void DurableStore::Erase(std::vector<std::string> names, std::string prefix, Erased done) {
  // So that unknown and repeated names cost no time under the lock, and no memory in the queue.
  std::erase_if(names, [snapshot = store_.snapshot()](const std::string& name) {
    return snapshot.Lookup(name) == nullptr;
  });
  std::ranges::sort(names);
  names.erase(std::ranges::unique(names).begin(), names.end());
  names.shrink_to_fit();
  const auto erase_in_memory = [&]() -> std::optional<absl::StatusOr<int>> {
    std::optional<Snapshot> before;  // frees the tensors, outside the lock
    const MutexLock lock(mutex_);
    const auto present = SelectErased(store_, names, prefix);
    if (!present.ok()) return present.status();
    before = store_.snapshot();
    for (const std::string& name : *present) {
      if (NeedsDisk(*before, name)) return std::nullopt;
    }
    return store_.Erase({present->begin(), present->end()});
  };
  if (const auto count = erase_in_memory()) return done(*count);
  Enqueue(std::make_shared<Operation>(Operation{
      .names = std::move(names), .prefix = std::move(prefix), .on_erased = std::move(done)}));
}

void DurableStore::Enqueue(std::shared_ptr<Operation> operation) {
  const MutexLock lock(mutex_);
  queue_.push_back(std::move(operation));
  has_work_.NotifyOne();
}

void DurableStore::CommitLoop() {
  pthread_setname_np(pthread_self(), "hp-commit");
  while (true) {
    MutexLock lock(mutex_);
    while (queue_.empty() && !is_stopping_) has_work_.Wait(mutex_);
    if (queue_.empty()) return;
    const auto operations = std::exchange(queue_, {});
    lock.Unlock();
    Batch batch;
    for (const std::shared_ptr<Operation>& operation : operations) {
      if (DependsOnClaims(*operation)) Flush(batch);
      if (absl::Status refusal = Join(operation, batch); !refusal.ok()) {
        operation->status = std::move(refusal);
        operation->Finish();
      }
    }
    Flush(batch);
  }
}

// Whether it must see the outcome of the batch so far.
bool DurableStore::DependsOnClaims(const Operation& operation) {
  const MutexLock lock(mutex_);
  for (const TensorStore::Write& write : operation.request.writes) {
    if (write.expected_version && claimed_.contains(write.name)) return true;
  }
  for (const std::string& name : operation.names) {
    if (claimed_.contains(name)) return true;
  }
  return !operation.prefix.empty();
}

// A store that has files to write joins no batch yet. It comes back to the queue once they are.
absl::Status DurableStore::Join(const std::shared_ptr<Operation>& operation, Batch& batch) {
  HP_RETURN_IF_ERROR(operation->status);
  Request& request = operation->request;
  if (!operation->on_erased) {
    if (!operation->is_planned || IsStale(*operation)) HP_RETURN_IF_ERROR(PlanWrites(*operation));
    HP_RETURN_IF_ERROR(ChargeLoadedRows(operation->change));
    if (request.draft == nullptr) request.draft = NewDraft();
    if (!request.draft->Provide(operation->change)) {
      request.draft->WhenWritten(request.wanted, [this, operation](const absl::Status& written) {
        operation->status = Refusal(written);
        Enqueue(operation);
      });
      return absl::OkStatus();
    }
  }
  HP_RETURN_IF_ERROR(Claim(*operation));
  if (request.seal) HP_RETURN_IF_ERROR(request.seal());
  batch.push_back(operation);
  return absl::OkStatus();
}

absl::Status DurableStore::PlanWrites(Operation& operation) {
  const Request& request = operation.request;
  DataDirectory::Change& change = operation.change = {};
  operation.bases.clear();
  operation.is_planned = true;
  if (request.ttl != absl::InfiniteDuration()) {
    for (const TensorStore::Write& write : request.writes) change.erased.push_back(write.name);
    return absl::OkStatus();
  }
  std::map<const Storage*, size_t> indexes;
  std::vector<const TensorHandle*> longest;  // for each write of `change`
  for (const TensorStore::Write& write : request.writes) {
    const TensorHandle& tensor = write.tensor.handle;
    // The store will copy a small tensor, so its storage does not last.
    const Storage* key =
        tensor.type().bytes() > kMostPackedBytes ? tensor.storage().get() : nullptr;
    size_t index = longest.size();
    if (key != nullptr) index = indexes.try_emplace(key, index).first->second;
    if (index == longest.size()) {
      longest.push_back(&tensor);
      change.writes.push_back({key});
    }
    if (tensor.type().bytes() > longest[index]->type().bytes()) longest[index] = &tensor;
    change.writes[index].tensors.push_back({write.name, tensor.type()});
  }
  for (size_t index = 0; index < longest.size(); ++index) {
    DataDirectory::Write& write = change.writes[index];
    const int64_t end = longest[index]->type().bytes();
    const int64_t base = operation.bases.emplace_back(std::min(directory_.BytesOf(write.key), end));
    HP_ASSIGN_OR_RETURN(const HostBytes memory, longest[index]->storage()->OnHost());
    write.pieces = PiecesOfRun(memory, base, end);
    const auto patch = request.patches.find(longest[index]->storage().get());
    if (patch == request.patches.end()) continue;
    for (NewPiece& piece : PiecesOfRows(patch->second)) write.pieces.push_back(std::move(piece));
  }
  return absl::OkStatus();
}

absl::Status DurableStore::ChargeLoadedRows(const DataDirectory::Change& change) {
  for (const DataDirectory::Write& write : change.writes) {
    const auto loaded = loaded_bytes_.find(write.key);
    if (loaded == loaded_bytes_.end()) continue;
    Reservation& charge = loaded_charges_[write.key];
    for (const NamedType& tensor : write.tensors) {
      const int64_t bytes = std::min(tensor.type.bytes(), loaded->second) - charge.bytes();
      if (bytes <= 0) continue;
      HP_ASSIGN_OR_RETURN(
          Reservation more,
          budget_.Reserve(bytes, "keeping the rows of a --load tensor under a name with no `ttl`"));
      more.Join(std::move(charge));
      charge = std::move(more);
    }
  }
  return absl::OkStatus();
}

// Keeps only what the rows on the disk need. Join() charges a waiting store again when it returns.
void DurableStore::RefundLoadedRows() {
  for (auto entry = loaded_charges_.begin(); entry != loaded_charges_.end();) {
    Reservation& charge = entry->second;
    charge.Split(std::max<int64_t>(charge.bytes() - directory_.BytesOf(entry->first), 0));
    entry = charge.bytes() == 0 ? loaded_charges_.erase(entry) : std::next(entry);
  }
}

// Whether rows that it meant to share have been deleted from the disk since it was planned.
bool DurableStore::IsStale(const Operation& operation) const {
  for (size_t index = 0; index < operation.bases.size(); ++index) {
    if (directory_.BytesOf(operation.change.writes[index].key) < operation.bases[index])
      return true;
  }
  return false;
}

absl::Status DurableStore::Claim(Operation& operation) {
  const MutexLock lock(mutex_);
  if (operation.on_erased) {
    HP_ASSIGN_OR_RETURN(operation.change.erased,
                        SelectErased(store_, operation.names, operation.prefix));
    claimed_.insert(operation.change.erased.begin(), operation.change.erased.end());
  }
  for (const TensorStore::Write& write : operation.request.writes) {
    if (!write.expected_version) continue;
    HP_RETURN_IF_ERROR(store_.CheckVersion(write.name, *write.expected_version));
  }
  for (const TensorStore::Write& write : operation.request.writes) claimed_.insert(write.name);
  return absl::OkStatus();
}

void DurableStore::Flush(Batch& batch) {
  std::vector<const DataDirectory::Change*> changes;
  for (const auto& operation : batch) changes.push_back(&operation->change);
  const absl::Status status = batch.empty() ? absl::OkStatus() : directory_.Commit(changes);
  for (const auto& operation : batch) {
    // One by one, so that a store that does not fit refuses no other call.
    const bool retries =
        absl::IsResourceExhausted(status) && batch.size() > 1 && !IsStale(*operation);
    const DataDirectory::Change* const change = &operation->change;
    operation->status = Refusal(retries ? directory_.Commit({&change, 1}) : status);
    if (operation->status.ok()) Publish(*operation);
  }
  RefundLoadedRows();
  MutexLock lock(mutex_);
  claimed_.clear();
  lock.Unlock();
  for (const auto& operation : std::exchange(batch, {})) operation->Finish();
}

void DurableStore::Publish(Operation& operation) {
  absl::Status status;
  if (operation.on_erased) {
    const std::vector<std::string>& names = operation.change.erased;
    const absl::StatusOr<int> count = store_.Erase({names.begin(), names.end()});
    operation.erased_count = count.value_or(0);
    status = count.status();
  } else {
    // The pieces hold the memory, and would outlive its charge if a later operation replaces it.
    operation.change = {};
    // Claim() has compared the versions, and since then a tensor can only have expired.
    for (TensorStore::Write& write : operation.request.writes) write.expected_version.reset();
    status = store_.Commit(std::move(operation.request.writes), operation.request.ttl);
  }
  // Only the system can refuse memory that the budget has granted. To go on would serve other
  // tensors than the disk holds.
  if (!status.ok()) CheckFailed(__FILE__, __LINE__, status.ToString().c_str());
}

void DurableStore::TidyLoop() {
  pthread_setname_np(pthread_self(), "hp-tidy");
  auto next = std::chrono::steady_clock::now();
  while (true) {
    MutexLock lock(mutex_);
    while (!is_stopping_ && stops_.WaitUntil(mutex_, next)) continue;
    if (is_stopping_) return;
    lock.Unlock();
    const absl::StatusOr<bool> has_more = directory_.Tidy();
    next = std::chrono::steady_clock::now();
    if (!has_more.ok()) {
      if (on_error_) on_error_(has_more.status());
      next += std::chrono::seconds(5);
    } else {
      // Even with more to do it pauses, since commits need the same lock.
      next += std::chrono::milliseconds(*has_more ? 5 : 100);
    }
  }
}

}  // namespace halfpipe::durable
