// What each command of `halfpipe` does. Results go to stdout, and all else to stderr.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "halfpipe/client_options.h"
#include "halfpipe/dtype.h"

namespace halfpipe::cli {

// A command line. The flags in main.cc explain the fields.
struct Invocation {
  std::vector<std::string> arguments;
  std::string server;
  ClientOptions client;
  absl::Time deadline = absl::InfiniteFuture();

  std::string file;
  std::string name;
  std::string prefix;
  std::string out;
  std::string format;
  std::optional<DType> dtype;
  std::optional<bool> has_header;
  std::vector<std::string> store;
  std::optional<absl::Duration> ttl;
  std::string device;
  bool stats = false;
  bool profile = false;
};

struct Command {
  std::string name;
  std::string operands;
  std::string summary;
  size_t least_arguments = 0;
  size_t most_arguments = 0;
  // The flags that it takes, besides the connection flags that every command takes.
  std::vector<std::string> flags;
  absl::Status (*run)(const Invocation&) = nullptr;
};

std::vector<Command> Commands();

}  // namespace halfpipe::cli
