#include "kernels/compiler/planner/compiled_program.h"

#include <algorithm>
#include <functional>
#include <map>

#include "absl/strings/match.h"
#include "kernels/base/status_macros.h"

namespace halfpipe {

// Notes each lookup that a compile makes.
class CompiledProgram::Recorder final : public ResidentTypes {
 public:
  static constexpr int64_t kNanosecondsPerAnswer = 500;

  Recorder(const ResidentTypes& residents, CompileMeter& meter)
      : residents_(residents), meter_(meter) {}

  std::optional<TensorType> Find(absl::string_view name) const override {
    HoldAnswer(name);
    return types_.insert_or_assign(std::string(name), residents_.Find(name)).first->second;
  }
  bool HasPrefix(absl::string_view prefix) const override {
    HoldAnswer(prefix);
    return prefixes_.insert_or_assign(std::string(prefix), residents_.HasPrefix(prefix))
        .first->second;
  }
  // Not recorded: only error messages list names, and errors are not cached.
  void ForEachName(absl::string_view prefix,
                   const std::function<bool(absl::string_view)>& visit) const override {
    residents_.ForEachName(prefix, visit);
  }

  // Frees each record as it is copied, so that the two sets never exist in full at once.
  absl::Status MoveTo(CompiledProgram& compiled) {
    for (; !prefixes_.empty(); prefixes_.erase(prefixes_.begin())) {
      HP_RETURN_IF_ERROR(meter_.Spend(kNanosecondsPerAnswer));
      if (!HasTensorUnder(prefixes_.begin()->first))
        compiled.prefixes_.emplace_back(*prefixes_.begin());
    }
    compiled.lookups_.reserve(types_.size());
    compiled.name_hashes_.reserve(types_.size());
    for (; !types_.empty(); types_.erase(types_.begin())) {
      HP_RETURN_IF_ERROR(meter_.Spend(kNanosecondsPerAnswer));
      compiled.lookups_.push_back({types_.begin()->first, types_.begin()->second});
      compiled.name_hashes_.push_back(ChangeLog::HashOf(types_.begin()->first));
    }
    return absl::OkStatus();
  }

 private:
  // Charges for a node of a map, and for the Lookup that it later becomes.
  void HoldAnswer(absl::string_view name) const {
    meter_.Hold(2 * (kBytes<decltype(types_)::value_type> + 2 * kAllocationOverhead) +
                std::ssize(name));
  }

  // Whether a tensor with this prefix was found. Checking that tensor then also proves that the
  // prefix exists, so the prefix need not be recorded.
  bool HasTensorUnder(const std::string& prefix) const {
    for (auto asked = types_.lower_bound(prefix);
         asked != types_.end() && absl::StartsWith(asked->first, prefix); ++asked) {
      if (asked->second.has_value() || !meter_.Spend(kNanosecondsPerAnswer).ok()) return true;
    }
    return false;
  }

  const ResidentTypes& residents_;
  CompileMeter& meter_;
  mutable std::map<std::string, std::optional<TensorType>> types_;
  mutable std::map<std::string, bool> prefixes_;
};

absl::StatusOr<CompiledProgram> CompiledProgram::Make(absl::string_view text,
                                                      const InputTypes& inputs,
                                                      const ResidentTypes& residents,
                                                      const std::set<std::string>& changing,
                                                      const Storing& storing, CompileMeter& meter) {
  // Enough for a search or an append to need just one compile.
  constexpr int kFirstResidents = 8;
  Recorder recorder(residents, meter);
  SizeTrace trace(meter);
  int residents_named = 0;
  const auto is_variable = [&](const Binding& binding) {
    return !binding.resident || ++residents_named <= kFirstResidents ||
           changing.contains(binding.name);
  };
  HP_ASSIGN_OR_RETURN(Graph graph, Compile(text, inputs, recorder, meter, {&trace, is_variable}));

  CompiledProgram compiled;
  HP_RETURN_IF_ERROR(recorder.MoveTo(compiled));
  for (const int index : graph.variable_bindings) {
    const Binding& binding = graph.bindings[index];
    const Shape& shape = binding.type.shape;
    meter.Hold(std::ssize(shape) * kGrowingBytes<int64_t>);
    HP_RETURN_IF_ERROR(meter.Spend(Recorder::kNanosecondsPerAnswer));
    compiled.base_sizes_.insert(compiled.base_sizes_.end(), shape.begin(), shape.end());
    if (!binding.resident) continue;
    std::ranges::lower_bound(compiled.lookups_, binding.name, {}, &Lookup::name)->is_variable =
        true;
  }
  HP_ASSIGN_OR_RETURN(compiled.plans_,
                      PlanTemplate::Make(std::move(graph), trace, storing, {}, meter));
  return compiled;
}

int64_t CompiledProgram::footprint_bytes() const {
  int64_t bytes = kBytes<CompiledProgram> + plans_.footprint_bytes() +
                  plans_.base()->footprint_bytes() + HeapBytes(base_sizes_) + HeapBytes(lookups_) +
                  HeapBytes(name_hashes_) + HeapBytes(prefixes_) + kBytes<uint64_t> +
                  kAllocationOverhead;
  for (const Lookup& lookup : lookups_) bytes += std::ssize(lookup.name);
  for (const auto& [prefix, exists] : prefixes_) bytes += std::ssize(prefix);
  return bytes;
}

std::optional<std::vector<int64_t>> CompiledProgram::SizesOf(const InputTypes& inputs,
                                                             const ResidentTypes& residents) const {
  std::vector<int64_t> sizes;
  sizes.reserve(base_sizes_.size());
  for (const int index : plans_.variable_bindings()) {
    const Binding& binding = plans_.base()->bindings[index];
    const std::optional<TensorType> type =
        binding.resident ? residents.Find(binding.name) : inputs.at(binding.name);
    if (!type || type->dtype != binding.type.dtype ||
        type->shape.size() != binding.type.shape.size()) {
      return std::nullopt;
    }
    sizes.insert(sizes.end(), type->shape.begin(), type->shape.end());
  }
  return sizes;
}

std::vector<int64_t> CompiledProgram::SizesAfter(const Plan& plan) const {
  std::map<BufferId, const Shape*> extended;
  for (const Plan::Output& output : plan.outputs) {
    if (output.prefix != kNoBuffer) extended.emplace(output.prefix, &output.type.shape);
  }
  std::vector<int64_t> sizes;
  for (const int index : plans_.variable_bindings()) {
    const Shape* shape = &plan.bindings[index].type.shape;
    const auto found = extended.find(index);
    if (found != extended.end() && found->second->size() == shape->size()) shape = found->second;
    sizes.insert(sizes.end(), shape->begin(), shape->end());
  }
  return sizes;
}

bool CompiledProgram::LookupsHold(const ResidentTypes& residents) const {
  const ChangeLog* const log = residents.change_log();
  const uint64_t held_at = *held_at_;
  if (log != nullptr && log->revision() == held_at) return true;
  const ChangeLog::Changes changes =
      log != nullptr ? log->Since(held_at) : ChangeLog::Changes::All();
  for (size_t index = 0; index < lookups_.size(); ++index) {
    if (!changes.MayInclude(name_hashes_[index])) continue;
    const Lookup& lookup = lookups_[index];
    if (!lookup.is_variable && residents.Find(lookup.name) != lookup.type) return false;
  }
  // A name's hash does not tell its prefixes, so these are always asked again.
  const auto same_prefix = [&](const auto& asked) {
    return residents.HasPrefix(asked.first) == asked.second;
  };
  if (!std::ranges::all_of(prefixes_, same_prefix)) return false;
  if (log != nullptr) *held_at_ = log->revision();
  return true;
}

std::set<std::string> CompiledProgram::Changing(const ResidentTypes& residents) const {
  std::set<std::string> changing;
  for (const Lookup& lookup : lookups_) {
    if (lookup.is_variable || (lookup.type && residents.Find(lookup.name) != lookup.type)) {
      changing.insert(changing.end(), lookup.name);
    }
  }
  return changing;
}

}  // namespace halfpipe
