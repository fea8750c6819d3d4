// One version of a program that the server offers by name.
#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "halfpipe/dtype.h"
#include "kernels/base/mutex.h"
#include "kernels/compiler/compile_meter.h"
#include "kernels/compiler/syntax/declaration.h"
#include "server/store/live_types.h"
#include "server/store/tensor_store.h"

namespace halfpipe {

// Its text and its inputs never change. Whether it compiles, and to what shapes, depends on the
// resident tensors. Thread-safe, but it must be used with only one store.
class NamedProgram {
 public:
  static constexpr int64_t kVaries = -1;
  // An input or output. A size that depends on the call is kVaries.
  struct Port {
    std::string name;
    DType dtype = DType::kF32;
    Shape shape;
  };
  enum class State : uint8_t {
    kReady,
    kLacksTensors,  // it names a tensor that a call has yet to store
    kMismatched,    // it does not compile with the tensors that calls have stored
    kBroken,        // it does not compile, whatever calls store
  };
  // What the program is, given the resident tensors of one moment.
  struct Description {
    State state = State::kReady;
    // The compiler's error. Only if there is none are the ports set.
    absl::Status error;
    std::vector<Port> inputs;
    std::vector<Port> outputs;
  };
  using SharedDescription = std::shared_ptr<const Description>;

  // Checks only the syntax. The inputs are the declared names that have no dot and are not among
  // `load_prefixes`.
  static absl::StatusOr<std::shared_ptr<const NamedProgram>> Parse(
      std::string text, const std::set<std::string>& load_prefixes);

  const std::string& text() const { return text_; }
  const std::vector<Declaration>& inputs() const { return inputs_; }

  // INVALID_ARGUMENT unless `given` names exactly its inputs. Without this check, a resident
  // tensor could stand in for a missing input, and an extra input could override the weights.
  absl::Status CheckInputs(const std::set<absl::string_view>& given) const;

  // The last description, or null if a tensor that it rests on has since come, gone or changed its
  // type. It compiles nothing.
  SharedDescription CachedDescription(const Snapshot& snapshot) const;
  // That, or else a new one, which takes several compiles. It fails only with the guard's error.
  absl::StatusOr<SharedDescription> Describe(TensorStore& store,
                                             const CompileGuard& guard = nullptr) const;

  // If `error` is the compiler's about a missing tensor, adds the others that are missing too.
  absl::Status WithMissingTensors(const absl::Status& error, const ResidentTypes& residents) const;

 private:
  // A description, with the answers from the store that it rests on.
  struct Cached {
    LiveTypes residents;
    Description description;
  };

  explicit NamedProgram(std::string text) : text_(std::move(text)) {}

  absl::StatusOr<Description> CompileSamples(const ResidentTypes& residents,
                                             const CompileGuard& guard) const;
  void Diagnose(const TensorStore& store, Cached& failed) const;

  const std::string text_;
  std::vector<Declaration> inputs_;
  std::vector<Declaration> declared_residents_;
  absl::StatusOr<std::set<std::string>> resident_names_;  // from ListFreeNames()

  mutable Mutex mutex_;
  mutable std::shared_ptr<const Cached> cached_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace halfpipe
