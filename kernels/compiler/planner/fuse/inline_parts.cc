#include "kernels/compiler/planner/fuse/inline_parts.h"

#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"

namespace halfpipe {
namespace {

// For each buffer that a map writes and does nothing else, that map's group.
using Writers = absl::flat_hash_map<BufferId, int>;

bool LoadsParts(const Group::Term& term) {
  return term.instruction.kind == Instruction::Kind::kLoadParts;
}

bool HasAccess(const Group::Term& term) {
  return term.instruction.kind == Instruction::Kind::kIota || term.access.buffer != kNoBuffer;
}

// Builds the new body of one group, whose concats all have the same windows.
class PartInliner {
 public:
  PartInliner(FusionState& state, const Writers& writers, Group& group, const Parts& windows)
      : state_(state),
        writers_(writers),
        group_(group),
        axis_(windows.seam_axis.value_or(0)),
        count_(windows.parts.size()),
        shape_(group.shape()) {
    shape_[axis_] = windows.parts[0].end;
  }

  // Changes nothing unless that saves a step.
  void Run() && {
    for (size_t window = 0; window < count_; ++window) {
      std::vector<int> copies(group_.terms().size(), -1);
      for (Group::Store store : group_.stores()) {
        store.term = CopyInto(window, store.term, copies);
        store.access.layout = InWindow(window, std::move(store.access.layout));
        stores_.push_back(std::move(store));
      }
      if (terms_.size() + stores_.size() > Group::kMaxTerms) return;
    }
    if (inlined_.empty()) return;
    group_.Narrow(axis_, shape_[axis_], std::move(terms_), std::move(stores_));
    for (const int index : inlined_) state_.group(index).DropStores();
  }

 private:
  SymLayout InWindow(size_t window, SymLayout layout) const {
    layout.offset += static_cast<int64_t>(window) * shape_[axis_] * layout.strides[axis_];
    return layout;
  }

  int Add(Group::Term term) {
    state_.Proceed();  // Fuse() reports it
    terms_.push_back(std::move(term));
    return static_cast<int>(terms_.size()) - 1;
  }

  // Copies a term of the group, with those that it needs, as it is inside one window.
  int CopyInto(size_t window, int index, std::vector<int>& copies) {
    index = group_.WithoutAliases(index);
    if (copies[index] >= 0) return copies[index];
    const Group::Term& original = group_.terms()[index];
    if (LoadsParts(original)) return copies[index] = ReadPart(original.concat, window);
    Group::Term term = original;
    for (int& operand : term.instruction.operands) {
      if (operand >= 0) operand = CopyInto(window, operand, copies);
    }
    if (HasAccess(term)) term.access.layout = InWindow(window, std::move(term.access.layout));
    return copies[index] = Add(std::move(term));
  }

  int ReadPart(const Operand& concat, size_t window) {
    const BufferId buffer = concat.buffers[window];
    const Source part{concat.parts[window].source.node, concat.parts[window].FromBegin(axis_)};
    if (const std::optional<int> computed = TryCompute(buffer, part)) return *computed;
    const DType dtype = state_.TypeOf(buffer);
    return Add(
        {.instruction = {.kind = Instruction::Kind::kLoad, .dtype = dtype, .lane = LaneOf(dtype)},
         .access = {buffer, part.layout}});
  }

  // Takes over the terms of the map that stores the part, if the window is that part's only reader
  // and reads each of its elements once.
  std::optional<int> TryCompute(BufferId buffer, const Source& part) {
    const auto found = writers_.find(buffer);
    if (found == writers_.end() || state_.ReadersOf(buffer) != 1) return std::nullopt;
    const Group& writer = state_.group(found->second);
    const Group::Store& store = writer.stores()[0];
    const SymInt elements = state_.nodes()[part.node].type.elements();
    if (terms_.size() > Group::kMaxTerms || ElementCount(writer.shape()) != elements ||
        !IsDense(writer.shape(), store.access.layout) ||
        !IsPermutation(shape_, part.layout, elements)) {
      return std::nullopt;
    }
    const int first = static_cast<int>(terms_.size());
    for (Group::Term term : writer.terms()) {
      if (term.alias >= 0) term.alias += first;
      for (int& operand : term.instruction.operands) {
        if (operand >= 0) operand += first;
      }
      if (HasAccess(term)) {
        std::optional<SymLayout> seen =
            Compose(shape_, part.layout, writer.shape(), term.access.layout);
        if (!seen) {
          terms_.resize(first);
          return std::nullopt;
        }
        term.access.layout = *std::move(seen);
      }
      Add(std::move(term));
    }
    inlined_.push_back(found->second);
    return first + store.term;
  }

  FusionState& state_;
  const Writers& writers_;
  Group& group_;
  const size_t axis_;
  const size_t count_;  // of windows
  SymShape shape_;      // of one window
  std::vector<Group::Term> terms_;
  std::vector<Group::Store> stores_;
  std::vector<int> inlined_;  // groups
};

// The windows that all the group's concats share, if they are worth making its index space.
const Parts* EqualWindows(const Group& group, const Writers& writers, const Tactics& tactics) {
  // Each band of the new step holds a run of every window.
  constexpr int64_t kMostInOneRow = 1 << 14;
  const auto has_stored_part = [&](const Group::Term& term) {
    return std::ranges::any_of(term.concat.buffers,
                               [&](BufferId buffer) { return writers.contains(buffer); });
  };
  const auto found = std::ranges::find_if(group.terms(), has_stored_part);
  if (found == group.terms().end()) return nullptr;
  const Parts& windows = found->concat;
  const SymInt width = windows.parts[0].end;
  const auto is_even = [&](const Parts::Part& part) { return part.end - part.begin == width; };
  for (const Group::Term& term : group.terms()) {
    if (!LoadsParts(term)) continue;
    if (term.concat.seam_axis != windows.seam_axis) return nullptr;
    if (!std::ranges::all_of(term.concat.parts, is_even)) return nullptr;
  }
  SymInt run = width;
  for (const SymInt size : std::span(group.shape()).subspan(windows.seam_axis.value_or(0) + 1)) {
    run *= size;
  }
  const bool is_worthwhile =
      IsWorthCutting(group, run, tactics) && run * std::ssize(windows.parts) <= kMostInOneRow;
  return is_worthwhile ? &windows : nullptr;
}

}  // namespace

bool IsWorthCutting(const Group& map, SymInt run, const Tactics& tactics) {
  constexpr int64_t kSmallMap = 1 << 12;
  constexpr int64_t kLongRun = 512;
  return run >= tactics.least_part_run &&
         (run >= kLongRun || ElementCount(map.shape()) <= kSmallMap);
}

void InlineParts(FusionState& state, const Tactics& tactics) {
  MemoryCharge charge(state.meter());
  Writers writers;
  // Producers go first, so a group's writers are known when it is reached.
  for (int index = state.group_count(); index-- > 0 && state.Proceed();) {
    Group& group = state.group(index);
    if (!group.is<Group::Map>()) continue;
    if (const Parts* windows = EqualWindows(group, writers, tactics)) {
      PartInliner(state, writers, group, *windows).Run();
    } else if (group.stores().size() == 1 && std::ranges::none_of(group.terms(), LoadsParts)) {
      charge.Add(kGrowingBytes<Writers::value_type>);
      writers[group.stores()[0].access.buffer] = index;
    }
  }
}

}  // namespace halfpipe
