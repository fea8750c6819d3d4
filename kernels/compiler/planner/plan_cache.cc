#include "kernels/compiler/planner/plan_cache.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/hash/hash.h"
#include "kernels/base/lru_cache.h"
#include "kernels/base/mutex.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/planner/compiled_program.h"

namespace halfpipe {
namespace {

constexpr size_t kMostCompilesPerProgram = 64;
constexpr size_t kMostResizedPlansPerProgram = 64;
// A growing tensor brings new sizes with every call, and their plans must not push other programs
// out. So a program's resized plans get at most this fraction of the cache.
constexpr int64_t kResizedFraction = 8;
constexpr int64_t kMostNanosecondsToFind = 2'000'000;
constexpr int64_t kMostBytesToFind = 2 << 20;
constexpr int64_t kMemoNodeBytes = 128;

// It leaves out the inputs' sizes.
size_t HashOfSignature(absl::string_view text, const InputTypes& inputs, const Storing& storing) {
  size_t hash = absl::HashOf(text, storing.outputs, storing.resident_inputs);
  for (const auto& [name, type] : inputs) {
    hash = absl::HashOf(hash, name, type.dtype, type.shape.size());
  }
  return hash;
}

// What a call asks for.
struct Query {
  absl::string_view text;
  const InputTypes& inputs;
  const ResidentTypes& residents;
  const Storing& storing;
  const size_t hash = HashOfSignature(text, inputs, storing);
};

// What the calls of one entry have in common. Of `inputs`, only the names matter.
struct Signature {
  std::string text;
  InputTypes inputs;
  Storing storing;

  bool Matches(const Query& query) const {
    const auto name = &InputTypes::value_type::first;
    return text == query.text && storing == query.storing &&
           std::ranges::equal(inputs, query.inputs, {}, name, name);
  }

  static int64_t BytesFor(const Query& query) {
    constexpr int64_t kNodeBytes = kBytes<InputTypes::value_type> + 2 * kAllocationOverhead;
    int64_t bytes = kBytes<Signature> + std::ssize(query.text);
    for (const auto& [name, type] : query.inputs) bytes += kNodeBytes + std::ssize(name);
    for (const auto* names : {&query.storing.outputs, &query.storing.resident_inputs}) {
      for (const std::string& name : *names) bytes += kNodeBytes + std::ssize(name);
    }
    return bytes;
  }
};

template <typename T>
struct Sized {
  std::shared_ptr<const T> value;
  int64_t bytes = 0;
};

struct ResizedPlan {
  const CompiledProgram* origin = nullptr;
  std::vector<int64_t> sizes;
  std::shared_ptr<const Plan> plan;
};

// All that is kept for one signature. It is replaced and never changed, so calls search it outside
// the lock. Both lists have the newest first.
struct Entry {
  Sized<Signature> signature;
  std::vector<Sized<CompiledProgram>> compiles;
  std::vector<Sized<ResizedPlan>> resized;  // each from one of `compiles`
};

// Null unless the entry has that compile's plan at these sizes.
std::shared_ptr<const Plan> ReadyPlan(const Entry& entry, const CompiledProgram& compiled,
                                      const std::vector<int64_t>& sizes) {
  if (compiled.IsBase(sizes)) return compiled.plans().base();
  for (const Sized<ResizedPlan>& kept : entry.resized) {
    if (kept.value->origin == &compiled && kept.value->sizes == sizes) return kept.value->plan;
  }
  return nullptr;
}

// The guard of a resize that no budget covers. Its time is limited too, but only by an estimate,
// and a lowering may grow with the sizes.
absl::Status AllowSmallResize(int64_t bytes) {
  return bytes <= kMostBytesToFind ? absl::OkStatus() : absl::ResourceExhaustedError("");
}

// Cuts the list to `most_items` and `most_bytes`, and returns the bytes that remain.
template <typename T>
int64_t Truncate(std::vector<Sized<T>>& list, size_t most_items, int64_t most_bytes) {
  int64_t bytes = 0;
  size_t kept = 0;
  for (; kept < std::min(list.size(), most_items) && list[kept].bytes <= most_bytes - bytes;
       ++kept) {
    bytes += list[kept].bytes;
  }
  list.resize(kept);
  return bytes;
}

}  // namespace

// Entries are found by hash alone. A newer one takes the place of one with the same hash.
struct PlanCache::State {
  using PlanOrNull = absl::StatusOr<std::shared_ptr<const Plan>>;

  State(int64_t capacity_bytes, Lowering lower)
      : capacity_bytes(capacity_bytes), lower(std::move(lower)), entries(capacity_bytes) {}

  std::shared_ptr<const Entry> Touch(size_t hash) {
    const MutexLock lock(mutex);
    const std::shared_ptr<const Entry>* found = entries.Find(hash);
    return found == nullptr ? nullptr : *found;
  }

  std::shared_ptr<const Entry> Touch(const Query& query) {
    const std::shared_ptr<const Entry> entry = Touch(query.hash);
    return entry != nullptr && entry->signature.value->Matches(query) ? entry : nullptr;
  }

  // Replaces the signature's entry with a copy that `change` has added to.
  void Update(size_t hash, const Sized<Signature>& signature,
              absl::FunctionRef<void(Entry&)> change) {
    // These are destroyed once the lock is released.
    std::vector<std::shared_ptr<const Entry>> evicted;
    const auto entry = std::make_shared<Entry>(Entry{signature});
    const MutexLock lock(mutex);
    const std::shared_ptr<const Entry>* old = entries.Find(hash);
    if (old != nullptr && (*old)->signature.value == signature.value) *entry = **old;
    change(*entry);

    int64_t bytes = kBytes<Entry> + signature.bytes;
    bytes += Truncate(entry->compiles, kMostCompilesPerProgram, capacity_bytes - bytes);
    if (entry->compiles.empty()) return;
    // A resized plan keeps its base alive, which would then no longer be counted.
    std::erase_if(entry->resized, [&](const Sized<ResizedPlan>& plan) {
      return std::ranges::none_of(entry->compiles, [&](const Sized<CompiledProgram>& compiled) {
        return compiled.value.get() == plan.value->origin;
      });
    });
    bytes += Truncate(entry->resized, kMostResizedPlansPerProgram,
                      std::min(capacity_bytes / kResizedFraction, capacity_bytes - bytes));
    evicted = entries.Insert(hash, entry, bytes);
  }

  // Lowerings point into the plan, so it must be at its final address.
  absl::Status Lower(Plan& plan, CompileMeter& meter) const {
    if (!lower) return absl::OkStatus();
    const int64_t before = meter.held_bytes();
    HP_RETURN_IF_ERROR(lower(plan, meter));
    plan.lowered_bytes = meter.held_bytes() - before;
    return absl::OkStatus();
  }

  // The plan from an earlier compile. Null if none fits, or if it would take over `nanoseconds`.
  PlanOrNull Reuse(const Query& query, const Entry& entry, int64_t nanoseconds,
                   CompileMeter& meter) {
    for (const Sized<CompiledProgram>& each : entry.compiles) {
      const CompiledProgram& compiled = *each.value;
      std::optional<std::vector<int64_t>> sizes = compiled.SizesOf(query.inputs, query.residents);
      if (!sizes) continue;
      const PlanTemplate& plans = compiled.plans();
      if (std::shared_ptr<const Plan> ready = ReadyPlan(entry, compiled, *sizes)) {
        if (!compiled.LookupsHold(query.residents)) continue;
        ++hits;
        return ready;
      }
      nanoseconds -= plans.NanosecondsToEvaluate();
      if (nanoseconds < 0) break;
      HP_RETURN_IF_ERROR(meter.Spend(plans.NanosecondsToEvaluate()));
      const std::optional<std::vector<int64_t>> values = plans.Evaluate(*sizes);
      if (!values || !compiled.LookupsHold(query.residents)) continue;
      if (plans.NanosecondsToInstantiate(*values) > nanoseconds) break;
      return Resize(query.hash, entry, compiled, *std::move(sizes), *values, meter);
    }
    return nullptr;
  }

  PlanOrNull Resize(size_t hash, const Entry& entry, const CompiledProgram& compiled,
                    std::vector<int64_t> sizes, std::span<const int64_t> values,
                    CompileMeter& meter) {
    HP_ASSIGN_OR_RETURN(std::shared_ptr<Plan> plan,
                        compiled.plans().Instantiate(sizes, values, meter));
    HP_RETURN_IF_ERROR(Lower(*plan, meter));
    ++resized;
    const int64_t bytes = kBytes<ResizedPlan> + HeapBytes(sizes) + plan->footprint_bytes();
    const Sized<ResizedPlan> added{
        std::make_shared<ResizedPlan>(ResizedPlan{&compiled, std::move(sizes), plan}), bytes};
    Update(hash, entry.signature,
           [&](Entry& own) { own.resized.insert(own.resized.begin(), added); });
    return plan;
  }

  PlanOrNull CompileAnew(const Query& query, const Entry* entry, CompileMeter& meter) {
    ++misses;
    std::set<std::string> changing;
    if (entry != nullptr) changing = entry->compiles.front().value->Changing(query.residents);
    HP_ASSIGN_OR_RETURN(CompiledProgram made,
                        CompiledProgram::Make(query.text, query.inputs, query.residents, changing,
                                              query.storing, meter));
    std::shared_ptr<Plan> plan = made.plans().base();
    HP_RETURN_IF_ERROR(Lower(*plan, meter));
    // So that ResizeAhead() can find the entry from a plan.
    plan->memo.GetOrMake<size_t>(this, [&] { return std::make_shared<const size_t>(query.hash); });
    Sized<Signature> signature{nullptr, Signature::BytesFor(query)};
    meter.Hold(signature.bytes);
    HP_RETURN_IF_ERROR(meter.Spend(0));
    // Looks again, since a call of other sizes may have added the entry in the meantime.
    const std::shared_ptr<const Entry> current = Touch(query);
    signature.value = current != nullptr
                          ? current->signature.value
                          : std::make_shared<Signature>(
                                Signature{std::string(query.text), query.inputs, query.storing});
    const int64_t bytes = made.footprint_bytes() + kMemoNodeBytes;
    const Sized<CompiledProgram> added{std::make_shared<CompiledProgram>(std::move(made)), bytes};
    Update(query.hash, signature,
           [&](Entry& own) { own.compiles.insert(own.compiles.begin(), added); });
    return plan;
  }

  const int64_t capacity_bytes;
  const Lowering lower;
  std::atomic<int64_t> hits = 0;
  std::atomic<int64_t> resized = 0;
  std::atomic<int64_t> misses = 0;

  Mutex mutex;
  LruCache<size_t, std::shared_ptr<const Entry>> entries ABSL_GUARDED_BY(mutex);
};

PlanCache::PlanCache(int64_t capacity_bytes, Lowering lower)
    : state_(std::make_unique<State>(capacity_bytes, std::move(lower))) {}

PlanCache::~PlanCache() = default;

std::shared_ptr<const Plan> PlanCache::Find(absl::string_view text, const InputTypes& inputs,
                                            const ResidentTypes& residents,
                                            const Storing& storing) {
  const Query query{text, inputs, residents, storing};
  const std::shared_ptr<const Entry> entry = state_->Touch(query);
  if (entry == nullptr) return nullptr;
  CompileMeter meter(AllowSmallResize);
  return state_->Reuse(query, *entry, kMostNanosecondsToFind, meter).value_or(nullptr);
}

absl::StatusOr<std::shared_ptr<const Plan>> PlanCache::GetOrCompile(absl::string_view text,
                                                                    const InputTypes& inputs,
                                                                    const ResidentTypes& residents,
                                                                    const CompileGuard& guard,
                                                                    const Storing& storing) {
  const Query query{text, inputs, residents, storing};
  const std::shared_ptr<const Entry> entry = state_->Touch(query);
  CompileMeter meter(guard);
  if (entry != nullptr) {
    State::PlanOrNull plan =
        state_->Reuse(query, *entry, std::numeric_limits<int64_t>::max(), meter);
    if (!plan.ok() || *plan != nullptr) return plan;
  }
  return state_->CompileAnew(query, entry.get(), meter);
}

void PlanCache::ResizeAhead(const Plan& plan) {
  const Plan& base = plan.base != nullptr ? *plan.base : plan;
  const auto hash = base.memo.GetOrMake<size_t>(state_.get(), [] { return nullptr; });
  const std::shared_ptr<const Entry> entry = hash != nullptr ? state_->Touch(*hash) : nullptr;
  if (entry == nullptr) return;
  const auto origin = std::ranges::find(entry->compiles, &base, [](const auto& each) {
    return static_cast<const Plan*>(each.value->plans().base().get());
  });
  if (origin == entry->compiles.end()) return;
  const CompiledProgram& compiled = *origin->value;
  std::vector<int64_t> sizes = compiled.SizesAfter(plan);
  const PlanTemplate& plans = compiled.plans();
  const int64_t nanoseconds = kMostNanosecondsToFind - plans.NanosecondsToEvaluate();
  if (nanoseconds < 0 || ReadyPlan(*entry, compiled, sizes) != nullptr) return;
  const std::optional<std::vector<int64_t>> values = plans.Evaluate(sizes);
  if (!values || plans.NanosecondsToInstantiate(*values) > nanoseconds) return;
  CompileMeter meter(AllowSmallResize);
  state_->Resize(*hash, *entry, compiled, std::move(sizes), *values, meter).IgnoreError();
}

PlanCache::Stats PlanCache::stats() const {
  const MutexLock lock(state_->mutex);
  return {.hits = state_->hits,
          .resized = state_->resized,
          .misses = state_->misses,
          .bytes = state_->entries.bytes()};
}

}  // namespace halfpipe
