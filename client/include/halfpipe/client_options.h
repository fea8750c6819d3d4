// The settings of a Client and of its calls.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "absl/time/time.h"

namespace halfpipe {

// Paths of PEM files. Each new connection uses their current contents. While one is empty, damaged
// or mismatched, as during a renewal, the last good contents stay in use, with a warning.
struct TlsOptions {
  // The authorities that may sign the server's certificate. Empty: the system's.
  std::string ca_file;
  // For mutual TLS, both of these.
  std::string cert_file;
  std::string key_file;
  // The name to expect in the server's certificate. Empty: the address's host.
  std::string server_name;
};

struct ClientOptions {
  // Unset: plain text.
  std::optional<TlsOptions> tls;
  // A bearer token, or a file that holds one on its first line that is neither blank nor a #
  // comment. The file is reread when it changes.
  std::string token;
  std::string token_file;
  // How long after its first failure a call goes on trying to reach a server. Zero: one attempt.
  absl::Duration retry_for = absl::Seconds(10);
  // By default the first call after a server restart fails: see IsRestart(). With this it does not,
  // which suits clients whose programs use only inputs, Weights and the tensors of --load.
  bool follow_restarts = false;
  // The most bytes of tensor elements that one request carries. Connecting lowers it to at most
  // half of the server's --max_message_size.
  int64_t chunk_bytes = int64_t{1} << 20;
  // Gets each warning as one line, on the thread of whichever call meets the fault, and must not
  // use the client. Unset: warnings go to stderr.
  std::function<void(const std::string&)> on_warning;
};

// The bytes of elements that a streamed call has moved. Totals grow as they become known.
struct Progress {
  int64_t sent = 0;
  int64_t to_send = 0;
  int64_t received = 0;
  int64_t to_receive = 0;
};

using ProgressCallback = std::function<void(const Progress&)>;

struct CallOptions {
  // For the whole call, repeats included. The server stops working then too.
  absl::Time deadline = absl::InfiniteFuture();
  ProgressCallback on_progress;
};

struct PutOptions {
  // Unset: until deleted or replaced.
  std::optional<absl::Duration> ttl;
  // "cpu", "cuda" or "cuda:N". Empty: the server chooses.
  std::string device;
  absl::Time deadline = absl::InfiniteFuture();
  ProgressCallback on_progress;
};

struct RunOptions {
  // Maps the name of an output or input to the resident name under which to keep it.
  std::map<std::string, std::string> store;
  // The rest are as in PutOptions.
  std::optional<absl::Duration> ttl;
  std::string device;
  absl::Time deadline = absl::InfiniteFuture();
  ProgressCallback on_progress;
  // Measures each kernel, and fills in RunStats::kernels. It changes no result.
  bool profile = false;
};

}  // namespace halfpipe
