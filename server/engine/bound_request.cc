#include "server/engine/bound_request.h"

#include <algorithm>
#include <bit>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/content_name.h"
#include "server/engine/resident_bindings.h"
#include "server/memory/byte_size.h"
#include "server/store/names.h"

namespace halfpipe {
namespace {

// Bookkeeping in the transport and the engine, for each call and for each name in a request.
constexpr int64_t kCallOverheadBytes = 32 * kKiB;
constexpr int64_t kNameOverheadBytes = kKiB;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Whether the buffer is one of the job's arguments, whose memory is charged already.
bool IsJobArgument(const Buffer& buffer) {
  switch (buffer.role) {
    case Buffer::Role::kBinding:
      return true;
    case Buffer::Role::kLiteral:
    case Buffer::Role::kComputed:
      return false;
  }
  HP_UNREACHABLE();
}

void SetHandle(BoundRequest::Operand& operand, TensorHandle handle) {
  operand.type = handle.type();
  // No other thread knows the operand yet.
  operand.arrived.store(operand.type.elements(), std::memory_order_relaxed);
  operand.handle = std::move(handle);
}

absl::Status SetResident(BoundRequest::Operand& operand,
                         std::shared_ptr<const ResidentTensor> resident) {
  if (const ChargedTensor* pinned = resident->pinned()) {
    SetHandle(operand, pinned->handle);
  } else {
    ChargedTensor tensor = resident->Read();
    if (!tensor.handle) return MissingTensorError(resident->name());  // evicted since the snapshot
    SetHandle(operand, std::move(tensor.handle));
    operand.eviction_guard = std::move(tensor.charge);
  }
  operand.resident = std::move(resident);
  return absl::OkStatus();
}

absl::Status CheckRequest(const Request& request, const TensorStore& store) {
  for (const auto& [name, input] : request.inputs) {
    HP_RETURN_IF_ERROR(CheckInputName(name));
    const auto* resident = std::get_if<ResidentName>(&input);
    if (resident != nullptr && resident->name.size() > kMaxNameBytes) {
      return CheckResidentName(resident->name);
    }
  }
  if (request.read_prefix.size() > kMaxNameBytes) return CheckResidentName(request.read_prefix);
  if (!request.read_prefix.empty() &&
      !(request.program.empty() && request.inputs.empty() && request.store.empty())) {
    return Invalid("`read_prefix` takes the place of a program, `inputs` and `store`");
  }
  if (request.ttl && *request.ttl <= absl::ZeroDuration()) {
    return Invalid("`ttl` is ", absl::FormatDuration(*request.ttl),
                   ", but must be above zero; leave it unset to keep tensors until deleted");
  }
  std::map<absl::string_view, absl::string_view> sources;
  for (const auto& [source, name] : request.store) {
    HP_RETURN_IF_ERROR(store.CheckWritable(name));
    if (const auto [other, is_new] = sources.emplace(name, source); !is_new) {
      return Invalid("`store` keeps both ", Quoted(other->second), " and ", Quoted(source),
                     " under the name ", Quoted(name));
    }
  }
  return absl::OkStatus();
}

int64_t RequestBytes(const Request& request) {
  int64_t bytes = kCallOverheadBytes + std::ssize(request.program) + std::ssize(request.device);
  for (const auto& [name, input] : request.inputs) {
    bytes += kNameOverheadBytes + std::ssize(name);
    if (const auto* tensor = std::get_if<Tensor>(&input)) bytes += tensor->bytes();
  }
  for (const auto& [source, name] : request.store) {
    bytes += kNameOverheadBytes + std::ssize(source) + std::ssize(name);
  }
  return bytes;
}

}  // namespace

absl::StatusOr<ChargedRequest> Charge(Request request, const TensorStore& store,
                                      MemoryBudget& budget) {
  HP_RETURN_IF_ERROR(CheckRequest(request, store));
  HP_ASSIGN_OR_RETURN(Reservation charge, budget.Reserve(RequestBytes(request), "the request"));
  return ChargedRequest{std::move(charge), std::move(request)};
}

absl::StatusOr<StorageLocks::Storages> ExpandPrefix(ChargedRequest& charged,
                                                    const Snapshot& snapshot,
                                                    MemoryBudget& budget) {
  Request& request = charged.request;
  const std::vector<absl::string_view> names = snapshot.NamesAtOrUnder(request.read_prefix);
  if (names.empty()) {
    return absl::NotFoundError(
        absl::StrCat("no tensor is named ", Quoted(request.read_prefix), " or starts with ",
                     Quoted(request.read_prefix + "."),
                     request.read_prefix.ends_with('.') ? "; leave out the dot" : ""));
  }
  request.program = "return ";
  request.inputs.clear();
  StorageLocks::Storages storages;
  // A program cannot spell every resident name, so each gets an alias. Aliases of one width sort as
  // the names do, and a lock compares storages quickly only if they keep their order.
  const int digits = static_cast<int>(std::bit_width(names.size()) + 3) / 4;
  for (const absl::string_view name : names) {
    const std::string alias = absl::StrFormat("t%0*x", digits, request.inputs.size());
    absl::StrAppend(&request.program, request.inputs.empty() ? "" : ",", alias);
    request.inputs.emplace(alias, ResidentName{std::string(name)});
    BoundRequest::Operand operand;
    HP_RETURN_IF_ERROR(SetResident(operand, snapshot.Lookup(name)));
    storages.push_back(operand.handle.storage().get());
  }
  charged.charge = {};
  HP_ASSIGN_OR_RETURN(charged.charge, budget.Reserve(RequestBytes(request), "the request"));
  return storages;
}

const std::string& ReplyName(const Request& request, const Plan::Output& output) {
  if (request.read_prefix.empty()) return output.name;
  return std::get<ResidentName>(request.inputs.at(output.name)).name;
}

bool HasResidentInputs(const Request& request, const Snapshot& snapshot) {
  return std::ranges::all_of(request.inputs, [&](const auto& named) {
    const auto* resident = std::get_if<ResidentName>(&named.second);
    return resident == nullptr || snapshot.Lookup(resident->name) != nullptr;
  });
}

absl::StatusOr<InputTypes> TypesOfInputs(const Request& request, const Snapshot& snapshot) {
  InputTypes types;
  for (const auto& [name, input] : request.inputs) {
    if (const auto* reference = std::get_if<ResidentName>(&input)) {
      HP_ASSIGN_OR_RETURN(const auto resident, snapshot.Require(reference->name));
      types.emplace(name, resident->type());
    } else if (const auto* tensor = std::get_if<Tensor>(&input)) {
      types.emplace(name, tensor->type());
    } else {
      types.emplace(name, std::get<TensorType>(input));
    }
  }
  return types;
}

Storing StoringOf(const Request& request) {
  Storing storing;
  for (const auto& [source, name] : request.store) {
    // A content name is checked against the whole tensor, before it is stored.
    if (!absl::StartsWith(name, kContentNamePrefix)) storing.outputs.insert(source);
  }
  if (storing.outputs.empty()) return storing;
  for (const auto& [name, input] : request.inputs) {
    if (std::holds_alternative<ResidentName>(input)) storing.resident_inputs.insert(name);
  }
  return storing;
}

bool DropPatchesOfCopies(const Request& request, const Plan& plan, Storing& storing) {
  const size_t before = storing.outputs.size();
  for (const Plan::Output& output : plan.outputs) {
    if (output.patch < 0) continue;
    const Binding& table = plan.bindings[output.prefix];
    const std::string& name =
        table.resident ? table.name : std::get<ResidentName>(request.inputs.at(table.name)).name;
    if (request.store.at(output.name) != name) storing.outputs.erase(output.name);
  }
  return storing.outputs.size() < before;
}

absl::StatusOr<std::shared_ptr<BoundRequest>> BoundRequest::Bind(ChargedRequest charged,
                                                                 std::shared_ptr<const Plan> plan,
                                                                 const Snapshot& snapshot) {
  auto bound = std::make_shared<BoundRequest>();
  bound->charges_->call = std::move(charged.charge);
  bound->request_ = std::move(charged.request);
  bound->job_.plan = std::move(plan);
  HP_RETURN_IF_ERROR(bound->BindInputs(snapshot));
  HP_RETURN_IF_ERROR(bound->BindArguments(snapshot));
  HP_RETURN_IF_ERROR(bound->BindStores());
  HP_RETURN_IF_ERROR(bound->BindUpdates(snapshot));
  HP_RETURN_IF_ERROR(bound->CheckInputsUsed());
  return bound;
}

ChargedRequest BoundRequest::Unbind(MemoryBudget& budget) {
  for (const auto& [name, operand] : inputs_) {
    if (!operand.arrives_later || !operand.handle) continue;
    HP_DCHECK(operand.complete());
    request_.inputs.at(name) = *operand.handle.Host();
  }
  ChargedRequest charged{std::move(charges_->call), std::move(request_)};
  // It grows only by inputs whose charge went to a store that failed, and which are still here.
  budget.Resize(charged.charge, RequestBytes(charged.request));
  return charged;
}

absl::Status BoundRequest::BindInputs(const Snapshot& snapshot) {
  for (const auto& [name, input] : request_.inputs) {
    Operand& operand = inputs_[name];
    if (const auto* reference = std::get_if<ResidentName>(&input)) {
      HP_RETURN_IF_ERROR(SetResident(operand, snapshot.Lookup(reference->name)));
    } else if (const auto* tensor = std::get_if<Tensor>(&input)) {
      SetHandle(operand, TensorHandle(*tensor));
    } else {
      operand.type = std::get<TensorType>(input);
      operand.arrives_later = true;
    }
  }
  return absl::OkStatus();
}

absl::Status BoundRequest::BindArguments(const Snapshot& snapshot) {
  const std::vector<Binding>& bindings = job_.plan->bindings;
  auto entries = FindResidentBindings(*job_.plan, snapshot);
  residents_ = std::vector<Operand>(bindings.size());
  job_.arguments.reserve(bindings.size());
  for (int index = 0; index < std::ssize(bindings); ++index) {
    const Binding& binding = bindings[index];
    Operand& operand = binding.resident ? residents_[index] : inputs_.at(binding.name);
    if (binding.resident) HP_RETURN_IF_ERROR(SetResident(operand, std::move(entries[index])));
    operand.argument = index;
    job_.arguments.push_back({operand.handle, operand.resident != nullptr, !operand.complete()});
  }
  return absl::OkStatus();
}

absl::Status BoundRequest::BindStores() {
  std::set<absl::string_view> stored_outputs;
  for (int index = 0; const Plan::Output& output : job_.plan->outputs) {
    const auto store = request_.store.find(output.name);
    if (output.name.empty()) {  // it belongs to a patch
      job_.deliveries.push_back(Delivery::kKeep);
    } else if (store == request_.store.end()) {
      HP_DCHECK(output.prefix == kNoBuffer);
      returned_.push_back(index);
      job_.deliveries.push_back(request_.delivery);
      if (const Operand* alias = OperandIn(output.buffer); alias != nullptr && alias->resident) {
        charges_->returned.push_back({alias->resident_charge(), alias->handle});
        job_.arguments[alias->argument].downloaded |= keeps(index);
      }
    } else {
      stores_.push_back({.name = store->second, .output = index, .patch = output.patch});
      if (output.prefix != kNoBuffer) stores_.back().prefix = OperandIn(output.prefix);
      stored_outputs.insert(output.name);
      job_.deliveries.push_back(Delivery::kKeep);
    }
    ++index;
  }
  for (const auto& [source, name] : request_.store) {
    if (stored_outputs.contains(source)) continue;
    const auto input = inputs_.find(source);
    if (input == inputs_.end()) {
      return Invalid("`store` names ", Quoted(source), ", which is neither an input nor an output ",
                     "such as ", Quoted(job_.plan->outputs.front().name));
    }
    stores_.push_back({.name = name, .input = &input->second});
  }
  return absl::OkStatus();
}

absl::Status BoundRequest::BindUpdates(const Snapshot& snapshot) {
  // Within one snapshot, equal names mean the same entry.
  std::map<const ResidentTensor*, Store*> overwritten;
  for (Store& store : stores_) {
    if (const auto entry = snapshot.Lookup(store.name)) overwritten.emplace(entry.get(), &store);
  }
  if (overwritten.empty()) return absl::OkStatus();
  ForEachResident([&](const Operand& operand) {
    const auto found = overwritten.find(operand.resident.get());
    if (found != overwritten.end()) found->second->replaced = found->first;
  });
  for (const Store& store : stores_) {
    if (store.replaced == nullptr) continue;
    const DType before = store.replaced->type().dtype;
    const DType after = TypeOf(store).dtype;
    const bool is_cast = store.input == nullptr && job_.plan->outputs[store.output].is_cast;
    if (before == after || is_cast) continue;
    return Invalid("the tensor ", Quoted(store.name), " is ", DTypeName(before),
                   ", and this call, which reads it, would replace it with ", DTypeName(after),
                   "; store ", DTypeName(before), "(...) to keep its type, or ", DTypeName(after),
                   "(...) to change it");
  }
  return absl::OkStatus();
}

bool BoundRequest::is_update() const {
  return std::ranges::any_of(stores_, [](const Store& store) { return store.replaced != nullptr; });
}

std::vector<std::string> BoundRequest::StoredNames() const {
  std::vector<std::string> names;
  names.reserve(stores_.size());
  for (const Store& store : stores_) names.push_back(store.name);
  return names;
}

bool BoundRequest::waits_for_client() const {
  return request_.delivery == Delivery::kStream ||
         std::ranges::any_of(inputs_, [](const auto& input) { return input.second.arrives_later; });
}

bool BoundRequest::streams_elements() const {
  return std::ranges::any_of(returned_, [&](int output) {
    return !keeps(output) && job_.plan->outputs[output].type.elements() > 0;
  });
}

bool BoundRequest::keeps(int output) const {
  switch (job_.deliveries[output]) {
    case Delivery::kKeep:
      return true;
    case Delivery::kStream:
      return false;
  }
  HP_UNREACHABLE();
}

const TensorType& BoundRequest::TypeOf(const Store& store) const {
  return store.input != nullptr ? store.input->type : job_.plan->outputs[store.output].type;
}

absl::Status BoundRequest::CheckInputsUsed() const {
  for (const auto& [name, operand] : inputs_) {
    if (operand.argument < 0 && !request_.store.contains(name)) {
      return Invalid("the input ", Quoted(name), " is named by neither the program nor `store`");
    }
  }
  return absl::OkStatus();
}

void BoundRequest::ForEachResident(absl::FunctionRef<void(const Operand&)> visit) const {
  for (const auto& [name, operand] : inputs_) {
    if (operand.resident) visit(operand);
  }
  for (const Operand& operand : residents_) {
    if (operand.resident) visit(operand);
  }
}

const BoundRequest::Operand& BoundRequest::Argument(int index) const {
  const Binding& binding = job_.plan->bindings[index];
  return binding.resident ? residents_[index] : inputs_.at(binding.name);
}

const BoundRequest::Operand* BoundRequest::OperandIn(BufferId buffer) const {
  const Buffer& found = job_.plan->buffers[buffer];
  return IsJobArgument(found) ? &Argument(found.index) : nullptr;
}

const void* BoundRequest::MemoryOf(int output) const {
  const BufferId buffer = job_.plan->outputs[output].buffer;
  if (const Operand* operand = OperandIn(buffer)) return operand;
  return &job_.plan->buffers[buffer];
}

int64_t BoundRequest::BytesNeeded(const Device::Estimate& estimate, bool on_host) const {
  // A saturating sum: tensors of up to 2^43 bytes each could overflow, and no budget is this large.
  const auto add = [](int64_t& sum, int64_t bytes) {
    constexpr int64_t kMostBytes = int64_t{1} << 60;
    sum = std::min(sum + std::min(bytes, kMostBytes), kMostBytes);
  };
  const Plan& plan = *job_.plan;
  int64_t bytes = 0;
  std::set<BufferId> counted;
  for (int i = 0; i < std::ssize(plan.outputs); ++i) {
    const Plan::Output& output = plan.outputs[i];
    if (keeps(i) && !IsJobArgument(plan.buffers[output.buffer]) &&
        counted.insert(output.buffer).second) {
      add(bytes, output.buffer_type().bytes());
    }
  }
  // The CPU's estimate includes the kept outputs. For a GPU they are added to its estimate, because
  // they may be downloaded at any time.
  add(bytes, on_host ? std::max<int64_t>(estimate.host_bytes - bytes, 0) : estimate.host_bytes);
  for (const auto& [name, operand] : inputs_) {
    if (operand.arrives_later) add(bytes, operand.type.bytes());
  }
  for (const Store& store : stores_) {
    add(bytes, ResidentTensor::OverheadBytes(store.name, TypeOf(store)));
    // Appended rows are held twice for a moment: as computed, and after the old ones.
    if (store.prefix != nullptr && plan.outputs[store.output].prefix_elements > 0) {
      add(bytes, plan.outputs[store.output].buffer_type().bytes());
    }
  }
  return bytes;
}

absl::Status BoundRequest::Reserve(MemoryBudget& budget, int64_t bytes) {
  if (bytes <= reserved_bytes_) return absl::OkStatus();
  HP_ASSIGN_OR_RETURN(Reservation more, budget.Reserve(bytes - reserved_bytes_, "the call"));
  charges_->call.Join(std::move(more));
  reserved_bytes_ = bytes;
  return absl::OkStatus();
}

absl::StatusOr<std::map<std::string, Tensor>> BoundRequest::Allocate() {
  std::map<std::string, Tensor> room;
  for (auto& [name, operand] : inputs_) {
    if (!operand.arrives_later) continue;
    HP_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(operand.type));
    operand.handle = TensorHandle(tensor);
    if (operand.argument >= 0) job_.arguments[operand.argument].handle = operand.handle;
    if (!operand.complete()) room.emplace(name, KeepingCharged(std::move(tensor)));
  }
  return room;
}

Tensor BoundRequest::KeepingCharged(Tensor tensor) const {
  const auto both = std::make_shared<std::pair<std::shared_ptr<const Charges>, Tensor>>(
      charges_, std::move(tensor));
  return {both->second.type(), std::shared_ptr<std::byte>(both, both->second.mutable_data())};
}

absl::StatusOr<Tensor> BoundRequest::Download(const TensorHandle& output, MemoryBudget& budget) {
  // Holding the bytes keeps their layout as it is.
  HP_ASSIGN_OR_RETURN(const HostBytes bytes, output.storage()->OnHost());
  if (!bytes.is_row_major()) {
    HP_ASSIGN_OR_RETURN(
        Reservation copy,
        budget.Reserve(
            output.type().bytes(),
            "returning a weight whole while other calls read it (RunStream needs no copy)"));
    charges_->call.Join(std::move(copy));
  }
  return output.Host();
}

absl::Status BoundRequest::FindLostTensor() const {
  absl::Status lost;
  ForEachResident([&](const Operand& operand) {
    if (!lost.ok() || !absl::IsDataLoss(operand.handle.storage()->OnHost().status())) return;
    lost = absl::DataLossError(absl::StrCat("the only copy of the tensor ",
                                            Quoted(operand.resident->name()),
                                            " was on a GPU that is lost; store it again"));
  });
  return lost;
}

absl::Status BoundRequest::CheckInputsArrived() const {
  for (const auto& [name, operand] : inputs_) {
    if (!operand.complete()) return Invalid("the input ", Quoted(name), " has not all arrived");
  }
  return absl::OkStatus();
}

}  // namespace halfpipe
