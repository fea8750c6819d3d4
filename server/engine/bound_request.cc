#include "server/engine/bound_request.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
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
  operand.arrived = operand.type.elements();
  operand.handle = std::move(handle);
}

absl::Status SetResident(BoundRequest::Operand& operand,
                         std::shared_ptr<const ResidentTensor> resident) {
  ChargedTensor tensor = resident->Read();
  if (!tensor.handle) return MissingTensorError(resident->name());  // evicted since the snapshot
  SetHandle(operand, std::move(tensor.handle));
  operand.resident = std::move(resident);
  operand.resident_charge = std::move(tensor.charge);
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

absl::StatusOr<std::shared_ptr<BoundRequest>> BoundRequest::Bind(const Request& request,
                                                                 std::shared_ptr<const Plan> plan,
                                                                 const Snapshot& snapshot,
                                                                 Reservation charge) {
  auto bound = std::make_shared<BoundRequest>();
  bound->charge_ = std::move(charge);
  bound->job_.plan = std::move(plan);
  bound->ttl_ = request.ttl.value_or(absl::InfiniteDuration());
  HP_RETURN_IF_ERROR(bound->BindInputs(request, snapshot));
  HP_RETURN_IF_ERROR(bound->BindArguments(snapshot));
  HP_RETURN_IF_ERROR(bound->BindStores(request));
  HP_RETURN_IF_ERROR(bound->BindUpdates());
  HP_RETURN_IF_ERROR(bound->CheckInputsUsed(request));
  return bound;
}

absl::Status BoundRequest::BindInputs(const Request& request, const Snapshot& snapshot) {
  for (const auto& [name, input] : request.inputs) {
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
  for (const Binding& binding : job_.plan->bindings) {
    Operand& operand = binding.resident ? residents_[binding.name] : inputs_.at(binding.name);
    if (binding.resident) HP_RETURN_IF_ERROR(SetResident(operand, snapshot.Lookup(binding.name)));
    operand.argument = static_cast<int>(job_.arguments.size());
    job_.arguments.push_back({operand.handle, operand.resident != nullptr, !operand.complete()});
  }
  return absl::OkStatus();
}

absl::Status BoundRequest::BindStores(const Request& request) {
  std::set<absl::string_view> stored_outputs;
  for (int index = 0; const Plan::Output& output : job_.plan->outputs) {
    const auto store = request.store.find(output.name);
    if (store == request.store.end()) {
      returned_.push_back(index);
      job_.deliveries.push_back(request.delivery);
    } else {
      stores_.push_back({store->second, index});
      stored_outputs.insert(output.name);
      job_.deliveries.push_back(Delivery::kKeep);
    }
    ++index;
  }
  for (const auto& [source, name] : request.store) {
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

absl::Status BoundRequest::BindUpdates() {
  if (stores_.empty()) return absl::OkStatus();
  std::map<absl::string_view, const ResidentTensor*> reads;
  for (const auto* operands : {&inputs_, &residents_}) {
    for (const auto& [name, operand] : *operands) {
      if (operand.resident) reads.emplace(operand.resident->name(), operand.resident.get());
    }
  }
  for (Store& store : stores_) {
    store.replaced = reads[store.name];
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

absl::Status BoundRequest::CheckInputsUsed(const Request& request) const {
  for (const auto& [name, operand] : inputs_) {
    if (operand.argument < 0 && !request.store.contains(name)) {
      return Invalid("the input ", Quoted(name), " is named by neither the program nor `store`");
    }
  }
  return absl::OkStatus();
}

const BoundRequest::Operand& BoundRequest::Argument(int index) const {
  const Binding& binding = job_.plan->bindings[index];
  return (binding.resident ? residents_ : inputs_).at(binding.name);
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
      add(bytes, output.type.bytes());
    }
  }
  // The CPU's estimate includes the kept outputs. For a GPU they are added to its estimate, because
  // they may be downloaded at any time.
  add(bytes, on_host ? std::max<int64_t>(estimate.host_bytes - bytes, 0) : estimate.host_bytes);
  for (const auto& [name, operand] : inputs_) {
    if (operand.arrives_later) add(bytes, operand.type.bytes());
  }
  for (const Store& store : stores_)
    add(bytes, ResidentTensor::OverheadBytes(store.name, TypeOf(store)));
  return bytes;
}

absl::Status BoundRequest::Reserve(MemoryBudget& budget, int64_t bytes) {
  if (bytes <= reserved_bytes_) return absl::OkStatus();
  HP_ASSIGN_OR_RETURN(Reservation more, budget.Reserve(bytes - reserved_bytes_, "the call"));
  charge_.Join(std::move(more));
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
    if (!operand.complete()) room.emplace(name, std::move(tensor));
  }
  return room;
}

absl::Status BoundRequest::FindLostTensor() const {
  for (const auto* operands : {&inputs_, &residents_}) {
    for (const auto& [name, operand] : *operands) {
      if (operand.resident && absl::IsDataLoss(operand.handle.Host().status())) {
        return absl::DataLossError(absl::StrCat("the only copy of the tensor ",
                                                Quoted(operand.resident->name()),
                                                " was on a GPU that is lost; store it again"));
      }
    }
  }
  return absl::OkStatus();
}

absl::Status BoundRequest::Commit(const std::vector<TensorHandle>& results, TensorStore& store) {
  for (const auto& [name, operand] : inputs_) {
    if (!operand.complete()) return Invalid("the input ", Quoted(name), " has not all arrived");
  }
  if (stores_.empty()) return absl::OkStatus();
  HP_DCHECK(results.size() == job_.plan->outputs.size());

  // Stored tensors that alias the same operand or buffer share one charge.
  std::map<const void*, std::shared_ptr<const Reservation>> charges;
  std::vector<TensorStore::Write> writes;
  for (const Store& each : stores_) {
    const Plan& plan = *job_.plan;
    const Buffer* buffer = each.input ? nullptr : &plan.buffers[plan.outputs[each.output].buffer];
    const bool is_alias = buffer != nullptr && IsJobArgument(*buffer);
    const Operand* operand = is_alias ? &Argument(buffer->index) : each.input;
    TensorHandle handle = each.input ? each.input->handle : results[each.output];
    auto& charge = operand != nullptr ? charges[operand] : charges[buffer];
    if (operand != nullptr && operand->resident) charge = operand->resident_charge;
    if (!charge) charge = std::make_shared<Reservation>(charge_.Split(handle.type().bytes()));
    writes.push_back({each.name,
                      {charge, std::move(handle)},
                      charge_.Split(ResidentTensor::OverheadBytes(each.name, TypeOf(each)))});
    if (each.replaced != nullptr) writes.back().expected_version = each.replaced->version();
  }
  return store.Commit(std::move(writes), ttl_);
}

}  // namespace halfpipe
