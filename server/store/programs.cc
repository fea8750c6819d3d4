#include "server/store/programs.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <set>
#include <sstream>
#include <system_error>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/status_macros.h"
#include "kernels/base/utf8.h"
#include "kernels/compiler/expand/declarations.h"
#include "kernels/compiler/syntax/diagnostics.h"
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

absl::StatusOr<Graph> CompileAt(int64_t sample, const NamedProgram& program,
                                const ResidentTypes& residents) {
  InputTypes types;
  for (const NamedProgram::Port& input : program.inputs) {
    TensorType& type = types[input.name] = {input.dtype, input.shape};
    std::ranges::replace(type.shape, NamedProgram::kVaries, sample);
    HP_RETURN_IF_ERROR(CheckShape(type.shape));
  }
  return Compile(program.text, types, residents);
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

absl::StatusOr<NamedProgram> LoadFile(const std::filesystem::path& path,
                                      const ResidentTypes& residents) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return absl::InvalidArgumentError(std::strerror(errno));
  std::ostringstream text;
  text << file.rdbuf();
  return NamedProgram::Describe(text.str(), residents);
}

}  // namespace

absl::StatusOr<NamedProgram> NamedProgram::Describe(std::string text,
                                                    const ResidentTypes& residents) {
  HP_ASSIGN_OR_RETURN(const std::vector<Declaration> declarations, ListDeclarations(text));
  const KnownSizes known = SizesOfResidents(declarations, residents);
  NamedProgram program{std::move(text)};
  std::set<std::string> seen;
  for (const Declaration& declaration : declarations) {
    // A dotted name is never an input here. If no resident tensor has it, compiling reports that.
    if (residents.Find(declaration.name) || absl::StrContains(declaration.name, '.')) continue;
    if (seen.insert(declaration.name).second) program.inputs.push_back(PortOf(declaration, known));
  }
  absl::Status first_error;
  for (const int64_t sample : kSampleSizes) {
    const absl::StatusOr<Graph> graph = CompileAt(sample, program, residents);
    first_error.Update(graph.status());
    if (graph.ok()) MergeOutputs(*graph, program.outputs);
  }
  if (program.outputs.empty()) return first_error;
  return program;
}

absl::Status NamedProgram::CheckInputs(const std::set<absl::string_view>& given) const {
  std::set<absl::string_view> declared;
  for (const Port& input : inputs) declared.insert(input.name);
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

absl::Status Programs::Load(const std::filesystem::path& folder, const ResidentTypes& residents) {
  std::error_code error;
  std::set<std::filesystem::path> paths;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    // Hidden files such as macOS's `._x.hp` and editors' lock files have the same extension.
    const bool is_hidden = absl::StartsWith(entry.path().filename().string(), ".");
    if (!is_hidden && absl::EqualsIgnoreCase(entry.path().extension().string(), ".hp")) {
      paths.insert(entry.path());
    }
  }
  if (error || paths.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--programs=", folder.string(), ": ", error ? error.message() : "it holds no NAME.hp"));
  }
  for (const std::filesystem::path& path : paths) {
    absl::StatusOr<NamedProgram> program = LoadFile(path, residents);
    if (!program.ok()) {
      return absl::Status(program.status().code(),
                          absl::StrCat(path.string(), ": ", program.status().message()));
    }
    if (!by_name_.emplace(path.stem().string(), *std::move(program)).second) {
      return absl::InvalidArgumentError(absl::StrCat(path.string(), ": another program is named ",
                                                     Quoted(path.stem().string()), " too"));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<const NamedProgram*> Programs::Find(const std::string& name) const {
  if (const auto found = by_name_.find(name); found != by_name_.end()) return &found->second;
  language::NearestName nearest;
  for (const auto& [other, program] : by_name_) {
    if (!nearest.Consider(ClipUtf8(name, kMaxNameBytes), other)) break;
  }
  return absl::NotFoundError(
      absl::StrCat("no program is named ", Quoted(name), "; ",
                   by_name_.empty() ? "the server was started without --programs"
                                    : absl::StrCat("the nearest is ", Quoted(nearest.best()))));
}

}  // namespace halfpipe
