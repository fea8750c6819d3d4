#include "server/programs/named_program.h"

#include <algorithm>
#include <array>
#include <map>
#include <span>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status_macros.h"
#include "kernels/compiler/expand/compile.h"
#include "kernels/compiler/expand/declarations.h"
#include "kernels/compiler/expand/free_names.h"
#include "server/store/names.h"

namespace halfpipe {
namespace {

// A program is compiled with each of these for its variable sizes, to learn which output sizes
// vary. Small ones suit programs that index a table by position, and those with many divisors suit
// programs that split an axis into heads or take its top k.
constexpr std::array<int64_t, 6> kSampleSizes = {2, 3, 48, 96, 768, 1536};

using KnownSizes = std::map<std::string, int64_t>;

// The named sizes that resident tensors fix, as `w: f16[N, K]` fixes K for `x: f16[B, K]`.
KnownSizes SizesOfResidents(const std::vector<Declaration>& declarations,
                            const ResidentTypes& residents) {
  KnownSizes known;
  for (const Declaration& declaration : declarations) {
    const std::optional<TensorType> type = residents.Find(declaration.name);
    if (!type || type->shape.size() != declaration.sizes.size()) continue;
    for (size_t axis = 0; axis < type->shape.size(); ++axis) {
      const auto* name = std::get_if<std::string>(&declaration.sizes[axis]);
      if (name != nullptr) known.emplace(*name, type->shape[axis]);
    }
  }
  return known;
}

NamedProgram::Port PortOf(const Declaration& declaration, const KnownSizes& known) {
  NamedProgram::Port port{declaration.name, declaration.dtype};
  for (const Declaration::Size& size : declaration.sizes) {
    const auto* name = std::get_if<std::string>(&size);
    if (name == nullptr) {
      port.shape.push_back(std::get<int64_t>(size));
    } else {
      port.shape.push_back(known.contains(*name) ? known.at(*name) : NamedProgram::kVaries);
    }
  }
  return port;
}

absl::StatusOr<InputTypes> TypesAt(int64_t sample, const std::vector<NamedProgram::Port>& inputs) {
  InputTypes types;
  for (const NamedProgram::Port& input : inputs) {
    TensorType& type = types[input.name] = {input.dtype, input.shape};
    std::ranges::replace(type.shape, NamedProgram::kVaries, sample);
    HP_RETURN_IF_ERROR(CheckShape(type.shape));
  }
  return types;
}

void MergeOutputs(const Graph& graph, std::vector<NamedProgram::Port>& outputs) {
  for (size_t i = 0; i < graph.outputs.size(); ++i) {
    const TensorType type = HintOf(graph.nodes[graph.outputs[i].node].type);
    if (i == outputs.size()) outputs.push_back({graph.outputs[i].name, type.dtype, type.shape});
    Shape& shape = outputs[i].shape;
    for (size_t axis = 0; axis < std::min(shape.size(), type.shape.size()); ++axis) {
      if (shape[axis] != type.shape[axis]) shape[axis] = NamedProgram::kVaries;
    }
  }
}

// As "'a', 'b' and 3 more".
std::string ListOfNames(std::span<const std::string> names) {
  constexpr size_t kMostShown = 8;
  const size_t shown = std::min(names.size(), kMostShown);
  const auto quote = [](std::string* text, const std::string& name) { *text += Quoted(name); };
  return absl::StrCat(
      absl::StrJoin(names.first(shown), ", ", quote),
      shown < names.size() ? absl::StrCat(" and ", names.size() - shown, " more") : "");
}

}  // namespace

absl::StatusOr<std::shared_ptr<const NamedProgram>> NamedProgram::Parse(
    std::string text, const std::set<std::string>& load_prefixes) {
  HP_ASSIGN_OR_RETURN(std::vector<Declaration> declarations, ListDeclarations(text));
  std::shared_ptr<NamedProgram> program(new NamedProgram(std::move(text)));
  program->resident_names_ = ListFreeNames(program->text_);
  std::set<std::string> seen;
  for (Declaration& declaration : declarations) {
    if (absl::StrContains(declaration.name, '.') || load_prefixes.contains(declaration.name)) {
      program->declared_residents_.push_back(std::move(declaration));
    } else if (seen.insert(declaration.name).second) {
      if (program->resident_names_.ok()) program->resident_names_->erase(declaration.name);
      program->inputs_.push_back(std::move(declaration));
    }
  }
  return program;
}

absl::Status NamedProgram::CheckInputs(const std::set<absl::string_view>& given) const {
  std::set<absl::string_view> declared;
  for (const Declaration& input : inputs_) declared.insert(input.name);
  for (const absl::string_view name : given) {
    if (declared.contains(name)) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("the program has no input ", Quoted(name), "; it takes ",
                     declared.empty() ? "none" : absl::StrJoin(declared, ", ")));
  }
  for (const absl::string_view name : declared) {
    if (given.contains(name)) continue;
    return absl::InvalidArgumentError(absl::StrCat("the request lacks the input ", Quoted(name)));
  }
  return absl::OkStatus();
}

NamedProgram::SharedDescription NamedProgram::CachedDescription(const Snapshot& snapshot) const {
  MutexLock lock(mutex_);
  const std::shared_ptr<const Cached> cached = cached_;
  lock.Unlock();
  if (cached == nullptr || !cached->residents.AgreeWith(snapshot)) return nullptr;
  return {cached, &cached->description};
}

absl::StatusOr<NamedProgram::SharedDescription> NamedProgram::Describe(
    TensorStore& store, const CompileGuard& guard) const {
  // LiveTypes pins no tensor, so it may see only part of one call's stores, and a compile can fail
  // for that alone. Such a failure is tried again.
  constexpr int kMostAttempts = 4;
  if (SharedDescription description = CachedDescription(store.snapshot())) return description;
  std::shared_ptr<Cached> fresh;
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    fresh = std::make_shared<Cached>(Cached{LiveTypes(store), {}});
    HP_ASSIGN_OR_RETURN(fresh->description, CompileSamples(fresh->residents, guard));
    if (fresh->description.error.ok()) break;
    Diagnose(store, *fresh);
    if (fresh->residents.AgreeWith(store.snapshot())) break;
  }
  const MutexLock lock(mutex_);
  cached_ = fresh;
  return SharedDescription(fresh, &fresh->description);
}

absl::StatusOr<NamedProgram::Description> NamedProgram::CompileSamples(
    const ResidentTypes& residents, const CompileGuard& guard) const {
  const KnownSizes known = SizesOfResidents(declared_residents_, residents);
  Description ready;
  for (const Declaration& input : inputs_) ready.inputs.push_back(PortOf(input, known));
  absl::Status error;
  for (const int64_t sample : kSampleSizes) {
    const absl::StatusOr<InputTypes> types = TypesAt(sample, ready.inputs);
    CompileMeter meter(guard);
    const absl::StatusOr<Graph> graph =
        types.ok() ? Compile(text_, *types, residents, meter) : types.status();
    HP_RETURN_IF_ERROR(meter.status());
    if (graph.ok()) {
      MergeOutputs(*graph, ready.outputs);
    } else if (error.ok() || !MissingNameOf(graph.status()).empty()) {
      // A missing tensor says more than an earlier error, which may be due to the sample.
      error = graph.status();
    }
  }
  return ready.outputs.empty() ? Description{.error = error} : ready;
}

void NamedProgram::Diagnose(const TensorStore& store, Cached& failed) const {
  const auto is_storable = [&](absl::string_view name) { return store.CheckWritable(name).ok(); };
  Description& description = failed.description;
  const std::string missing = MissingNameOf(description.error);
  if (!resident_names_.ok()) {
    description.state = State::kBroken;
    // The compiler's own error is the better one, if it got that far.
    if (!missing.empty()) description.error = resident_names_.status();
  } else if (!missing.empty() && is_storable(missing)) {
    description.state = State::kLacksTensors;
    description.error = WithMissingTensors(description.error, failed.residents);
  } else {
    description.state =
        failed.residents.FoundAny(is_storable) ? State::kMismatched : State::kBroken;
  }
}

absl::Status NamedProgram::WithMissingTensors(const absl::Status& error,
                                              const ResidentTypes& residents) const {
  const std::string first = MissingNameOf(error);
  if (first.empty() || !resident_names_.ok()) return error;
  std::vector<std::string> missing;
  for (const std::string& name : *resident_names_) {
    if (!residents.Find(name) && !residents.HasPrefix(name + ".")) missing.push_back(name);
  }
  const auto covers_first = [&](const std::string& name) {
    return name == first || first.starts_with(name + ".");
  };
  if (std::ranges::none_of(missing, covers_first)) missing.insert(missing.begin(), first);
  absl::Status told = absl::NotFoundError(absl::StrCat(
      "the program is not ready: it lacks ", ListOfNames(missing), "\n", error.message()));
  error.ForEachPayload(
      [&](absl::string_view key, const absl::Cord& value) { told.SetPayload(key, value); });
  return told;
}

}  // namespace halfpipe
