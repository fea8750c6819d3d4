// The Halfpipe SDK. See docs/sdk.md.
//
//   absl::StatusOr<halfpipe::Client> client = halfpipe::Client::Connect("localhost:50051");
//   absl::Status stored = client->Put("w", weights);
//   absl::StatusOr<halfpipe::Outputs> outputs = client->Run("y = gelu(x @ w.T)", {{"x", x}});
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "halfpipe/client_options.h"
#include "halfpipe/dtype.h"
#include "halfpipe/tensor.h"

namespace halfpipe {

// A program's text, or the name of a program that the server has.
class Program {
 public:
  // NOLINTBEGIN(google-explicit-constructor): text is the usual way to give a program.
  Program(std::string text) : source_(std::move(text)) {}
  Program(const char* text) : source_(text) {}
  // NOLINTEND(google-explicit-constructor)

  // NAME.hp in the server's --programs folder.
  static Program Named(std::string name);

  bool named() const { return named_; }
  // The text or the name.
  const std::string& source() const { return source_; }

 private:
  std::string source_;
  bool named_ = false;
};

// A tensor that is on the server already.
struct Resident {
  std::string name;
};

// A tensor named by its content, which servers hold as a cache. A call that takes one sends only
// the name, and uploads the elements if that server lacks them. Copies are cheap. The elements must
// not change.
class Weights {
 public:
  // Hashes the elements, so make one and keep it. A server drops its copy `ttl` after the upload,
  // or sooner if it needs the memory. With std::nullopt, the copy stays until it is deleted.
  explicit Weights(Tensor tensor, std::optional<absl::Duration> ttl = absl::Hours(1));

  // "sha256.HEX".
  const std::string& name() const { return name_; }
  const Tensor& tensor() const { return tensor_; }
  std::optional<absl::Duration> ttl() const { return ttl_; }

 private:
  Tensor tensor_;
  std::string name_;
  std::optional<absl::Duration> ttl_;
};

// Only Explain() takes a bare TensorType.
using Input = std::variant<Tensor, Resident, Weights, TensorType>;
using Inputs = std::map<std::string, Input>;

struct TensorInfo {
  std::string name;
  TensorType type;
  // From List(): the time that the tensor has left, if it was stored with a ttl.
  std::optional<absl::Duration> ttl = std::nullopt;
};

// One kernel of a run with RunOptions::profile.
struct KernelProfile {
  std::string description;
  // The line of the program that holds the kernel's costliest operation, counted from 1.
  int line = 0;
  absl::Duration time;  // summed over workers
  double flops = 0;
  int64_t bytes = 0;  // read and written
  // Among the elements that it wrote.
  int64_t nan_count = 0;
  int64_t infinity_count = 0;
};

// Where and how a program ran.
struct RunStats {
  std::string device;
  int kernel_count = 0;
  absl::Duration queue_time;
  absl::Duration compute_time;
  // The server process, and the id that its log lines about this call carry.
  std::string instance_id;
  std::string request_id;
  // With RunOptions::profile, in the order of Explanation::kernels.
  std::vector<KernelProfile> kernels;
};

struct Outputs {
  // Stored outputs are not among them.
  std::map<std::string, Tensor> tensors;
  RunStats stats;

  // Requires an output of that name.
  const Tensor& at(const std::string& name) const { return tensors.at(name); }
};

// Consecutive elements of one output. Each output's chunks come in order.
struct OutputChunk {
  // The whole output. Valid only during the callback.
  const TensorInfo& output;
  // The row-major index of the first element.
  int64_t offset = 0;
  // One-dimensional. It may be kept.
  Tensor elements;
};

// An error cancels the call and becomes its result.
using ChunkCallback = std::function<absl::Status(const OutputChunk&)>;

struct StreamedOutputs {
  // In the program's order. An empty output is here though it has no chunk.
  std::vector<TensorInfo> outputs;
  RunStats stats;
};

struct Explanation {
  std::vector<TensorInfo> outputs;
  // One line for each kernel after fusion.
  std::vector<std::string> kernels;
  double flops = 0;
  int64_t peak_memory_bytes = 0;
};

struct ServerInfo {
  struct Device {
    std::string name;
    std::string description;
    int parallelism = 0;
    int64_t memory_limit_bytes = 0;
    int64_t memory_used_bytes = 0;
  };

  std::string version;
  std::string instance_id;
  int active_runs = 0;
  int64_t max_message_bytes = 0;
  std::vector<Device> devices;
  // Whether tensors with no ttl survive a restart.
  bool durable = false;
};

class Router;

// Thread-safe. Copies share their connections. Every method blocks, and runs its callbacks on the
// calling thread. Calls that store nothing, and Put(), are retried while the server is unavailable.
class Client {
 public:
  // Connects to the one server at "HOST:PORT" or "unix:PATH", and fails unless it answers.
  static absl::StatusOr<Client> Connect(const std::string& address,
                                        const ClientOptions& options = {},
                                        absl::Time deadline = absl::InfiniteFuture());
  // Spreads calls over every IP address of these names, and skips a replica that is unavailable.
  // Programs may use inputs, Weights and the tensors of --load. Storing and deleting are refused.
  static absl::StatusOr<Client> ConnectToReplicas(const std::vector<std::string>& addresses,
                                                  const ClientOptions& options = {},
                                                  absl::Time deadline = absl::InfiniteFuture());

  absl::StatusOr<Outputs> Run(const Program& program, const Inputs& inputs = {},
                              const RunOptions& options = {}) const;
  // Hands over results as they arrive, and keeps none. They are provisional until this returns OK.
  // The call is not repeated once `on_chunk` has run.
  absl::StatusOr<StreamedOutputs> RunStream(const Program& program, const Inputs& inputs,
                                            const ChunkCallback& on_chunk,
                                            const RunOptions& options = {}) const;
  // Checks and plans a program. No elements are sent.
  absl::StatusOr<Explanation> Explain(const Program& program, const Inputs& inputs = {},
                                      const CallOptions& options = {}) const;

  absl::Status Put(const std::string& name, const Tensor& tensor,
                   const PutOptions& options = {}) const;
  absl::StatusOr<Tensor> Get(const std::string& name, const CallOptions& options = {}) const;
  // One call and one snapshot, so tensors that were stored together come back together.
  absl::StatusOr<std::map<std::string, Tensor>> GetMany(const std::vector<std::string>& names,
                                                        const CallOptions& options = {}) const;
  // The tensor named `prefix` and those that start with it and a dot, all from one snapshot.
  // NOT_FOUND if there is none.
  absl::StatusOr<std::map<std::string, Tensor>> GetPrefix(const std::string& prefix,
                                                          const CallOptions& options = {}) const;
  // Every resident tensor whose name starts with `prefix`, in name order.
  absl::StatusOr<std::vector<TensorInfo>> List(const std::string& prefix = "",
                                               const CallOptions& options = {}) const;
  // Returns how many of them were resident.
  absl::StatusOr<int> Delete(const std::vector<std::string>& names,
                             const CallOptions& options = {}) const;
  // Deletes, all at once, the tensor named `prefix` and those whose names continue it with a dot:
  // "net" covers `net.bias`, but not `network`. Returns how many there were.
  absl::StatusOr<int> DeletePrefix(const std::string& prefix,
                                   const CallOptions& options = {}) const;
  absl::StatusOr<ServerInfo> Info(const CallOptions& options = {}) const;

 private:
  explicit Client(std::shared_ptr<Router> router) : router_(std::move(router)) {}

  std::shared_ptr<Router> router_;
};

// OK once the server reports SERVING, for which it waits up to `options.retry_for`. Needs no token.
// The `service` "liveness" is SERVING while the server loads too.
absl::Status CheckHealth(const std::string& address, const ClientOptions& options = {},
                         absl::Time deadline = absl::InfiniteFuture(),
                         const std::string& service = "");

// Whether a call was refused because another server process now answers at the address. The call
// did nothing there, the old resident tensors are gone, and later calls go to the new process.
bool IsRestart(const absl::Status& status);

// The id that the server's log lines about a failed call carry, or "" if no server answered.
std::string RequestIdOf(const absl::Status& status);

}  // namespace halfpipe
