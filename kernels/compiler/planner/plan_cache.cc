#include "kernels/compiler/planner/plan_cache.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/hash/hash.h"
#include "absl/strings/match.h"
#include "kernels/base/lru_cache.h"
#include "kernels/base/mutex.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/planner/make_plan.h"

namespace halfpipe {
namespace {

// The lookups of resident tensors that a compile made, with their results. A cached plan is valid
// for as long as they still give those results.
struct Answers {
  std::vector<std::pair<std::string, std::optional<TensorType>>> types;
  std::vector<std::pair<std::string, bool>> prefixes;

  bool HoldFor(const ResidentTypes& residents) const {
    const auto same_type = [&](const auto& asked) {
      return residents.Find(asked.first) == asked.second;
    };
    const auto same_prefix = [&](const auto& asked) {
      return residents.HasPrefix(asked.first) == asked.second;
    };
    return std::ranges::all_of(types, same_type) && std::ranges::all_of(prefixes, same_prefix);
  }
};

class Recorder final : public ResidentTypes {
 public:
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
  absl::StatusOr<Answers> TakeAnswers() {
    Answers answers;
    for (; !prefixes_.empty(); prefixes_.erase(prefixes_.begin())) {
      HP_RETURN_IF_ERROR(meter_.Spend(kNanosecondsPerAnswer));
      if (!HasTensorUnder(prefixes_.begin()->first))
        answers.prefixes.emplace_back(*prefixes_.begin());
    }
    answers.types.reserve(types_.size());
    for (; !types_.empty(); types_.erase(types_.begin())) {
      HP_RETURN_IF_ERROR(meter_.Spend(kNanosecondsPerAnswer));
      answers.types.emplace_back(*types_.begin());
    }
    return answers;
  }

 private:
  static constexpr int64_t kNanosecondsPerAnswer = 500;

  // Charges for a node of a map, and for the entry in Answers that it later becomes.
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

struct Entry {
  std::string text;
  InputTypes inputs;
  Answers answers;
  std::shared_ptr<const Plan> plan;
};

size_t HashOf(absl::string_view text, const InputTypes& inputs) {
  size_t hash = absl::HashOf(text);
  for (const auto& [name, type] : inputs) hash = absl::HashOf(hash, name, type.dtype, type.shape);
  return hash;
}

template <typename Pairs>
size_t BytesOfPairs(const Pairs& pairs) {
  size_t bytes = 0;
  for (const auto& pair : pairs) bytes += sizeof(pair) + pair.first.size();
  return bytes;
}

int64_t BytesOf(const Entry& entry) {
  return entry.plan->footprint_bytes() +
         static_cast<int64_t>(sizeof(entry) + entry.text.size() + BytesOfPairs(entry.inputs) +
                              BytesOfPairs(entry.answers.types) +
                              BytesOfPairs(entry.answers.prefixes));
}

}  // namespace

// Entries are found by hash alone, so that all comparing happens outside the lock. A newer entry
// takes the place of one with the same hash.
struct PlanCache::State {
  State(int64_t capacity_bytes, Lowering lower)
      : capacity_bytes(capacity_bytes), lower(std::move(lower)), entries(capacity_bytes) {}

  std::shared_ptr<const Entry> Touch(size_t hash) {
    const MutexLock lock(mutex);
    const std::shared_ptr<const Entry>* found = entries.Find(hash);
    return found == nullptr ? nullptr : *found;
  }

  void Insert(size_t hash, const std::shared_ptr<const Entry>& entry) {
    const int64_t bytes = BytesOf(*entry);
    if (bytes > capacity_bytes) return;
    std::vector<std::shared_ptr<const Entry>> evicted;  // destroyed once the lock is released
    const MutexLock lock(mutex);
    evicted = entries.Insert(hash, entry, bytes);
  }

  const int64_t capacity_bytes;
  const Lowering lower;
  std::atomic<int64_t> hits = 0;
  std::atomic<int64_t> misses = 0;

  Mutex mutex;
  LruCache<size_t, std::shared_ptr<const Entry>> entries ABSL_GUARDED_BY(mutex);
};

PlanCache::PlanCache(int64_t capacity_bytes, Lowering lower)
    : state_(std::make_unique<State>(capacity_bytes, std::move(lower))) {}

PlanCache::~PlanCache() = default;

std::shared_ptr<const Plan> PlanCache::Find(absl::string_view text, const InputTypes& inputs,
                                            const ResidentTypes& residents) {
  const std::shared_ptr<const Entry> entry = state_->Touch(HashOf(text, inputs));
  if (entry == nullptr || entry->text != text || entry->inputs != inputs ||
      !entry->answers.HoldFor(residents)) {
    return nullptr;
  }
  ++state_->hits;
  return entry->plan;
}

absl::StatusOr<std::shared_ptr<const Plan>> PlanCache::GetOrCompile(absl::string_view text,
                                                                    const InputTypes& inputs,
                                                                    const ResidentTypes& residents,
                                                                    const CompileGuard& guard) {
  if (std::shared_ptr<const Plan> cached = Find(text, inputs, residents)) return cached;
  ++state_->misses;
  CompileMeter meter(guard);
  Recorder recorder(residents, meter);
  HP_ASSIGN_OR_RETURN(Graph graph, Compile(text, inputs, recorder, meter));
  HP_ASSIGN_OR_RETURN(Answers answers, recorder.TakeAnswers());
  HP_ASSIGN_OR_RETURN(Plan made, MakePlan(std::move(graph), meter));
  // Lowerings point into the plan, so it must be at its final address first.
  const auto plan = std::make_shared<Plan>(std::move(made));
  if (state_->lower) {
    const int64_t before = meter.held_bytes();
    HP_RETURN_IF_ERROR(state_->lower(*plan, meter));
    plan->lowered_bytes = meter.held_bytes() - before;
  }
  meter.Hold(kBytes<Entry> + std::ssize(text) + static_cast<int64_t>(BytesOfPairs(inputs)) +
             2 * kAllocationOverhead * std::ssize(inputs));
  HP_RETURN_IF_ERROR(meter.Spend(0));
  const auto entry = std::make_shared<Entry>(Entry{
      .text = std::string(text),
      .inputs = inputs,
      .answers = std::move(answers),
      .plan = plan,
  });
  state_->Insert(HashOf(text, inputs), entry);
  return entry->plan;
}

PlanCache::Stats PlanCache::stats() const {
  const MutexLock lock(state_->mutex);
  return {.hits = state_->hits, .misses = state_->misses, .bytes = state_->entries.bytes()};
}

}  // namespace halfpipe
