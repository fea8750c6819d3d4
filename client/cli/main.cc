// The command-line client. See docs/cli.md.
#include <malloc.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <span>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "client/cli/commands.h"
#include "client/cli/signals.h"
#include "halfpipe/client.h"
#include "kernels/base/status_macros.h"

ABSL_FLAG(std::string, server, "",
          "HOST:PORT or unix:PATH. By default $HALFPIPE_ADDRESS, or 127.0.0.1:50051");
ABSL_FLAG(absl::Duration, timeout, absl::InfiniteDuration(), "Gives up after this long, as in 30s");
ABSL_FLAG(absl::Duration, retry_for, absl::ZeroDuration(),
          "How long to keep trying a server that is away or not ready");
ABSL_FLAG(bool, tls, false, "Uses TLS, as each of the next four does too");
ABSL_FLAG(std::string, tls_ca, "", "A PEM file of authorities to trust in place of the system's");
ABSL_FLAG(std::string, tls_cert, "", "The client's certificate, for mutual TLS");
ABSL_FLAG(std::string, tls_key, "", "That certificate's key");
ABSL_FLAG(std::string, tls_server_name, "", "The name to expect in the server's certificate");
ABSL_FLAG(std::string, token_file, "", "Holds a bearer token. By default $HALFPIPE_TOKEN is one");

ABSL_FLAG(std::string, file, "", "In place of PROGRAM: a file that holds it, or - for stdin");
ABSL_FLAG(std::string, name, "", "In place of PROGRAM: one of the server's named programs");
ABSL_FLAG(std::string, prefix, "", "In place of NAME, for get and rm: PREFIX and all of PREFIX.*");
ABSL_FLAG(std::string, dtype, "", "Converts the floats of files and literals to f16, bf16 or f32");
ABSL_FLAG(std::string, header, "", "yes or no: whether a table's first row is a header");
ABSL_FLAG(std::string, out, "", "Saves to this .npy, .npz, .safetensors, .csv, .tsv or .json file");
ABSL_FLAG(std::string, format, "", "Prints as json, csv or tsv, with every bit of every value");
ABSL_FLAG(std::vector<std::string>, store, {},
          "SOURCE[=NAME],...: keeps outputs or inputs resident");
ABSL_FLAG(absl::Duration, ttl, absl::InfiniteDuration(), "How long what is stored lives");
ABSL_FLAG(std::string, device, "", "Insists on cpu, cuda or cuda:N");
ABSL_FLAG(bool, stats, false, "Reports the device, kernels and times on stderr");
ABSL_FLAG(bool, profile, false, "Reports each kernel's line, time and NaNs on stderr");

namespace halfpipe::cli {
namespace {

using Names = std::vector<std::string>;

Names ServerFlags() {
  return {"server",   "timeout", "retry_for",       "tls",       "tls_ca",
          "tls_cert", "tls_key", "tls_server_name", "token_file"};
}

// The flags of all commands, without duplicates.
Names CommandFlags() {
  Names names;
  for (const Command& command : Commands()) {
    for (const std::string& name : command.flags) {
      if (std::ranges::count(names, name) == 0) names.push_back(name);
    }
  }
  return names;
}

std::string Describe(const Names& flags) {
  std::string text;
  for (const std::string& name : flags) {
    absl::StrAppendFormat(&text, "  --%-17s%s\n", name, absl::FindCommandLineFlag(name)->Help());
  }
  return text;
}

std::string Usage() {
  std::string text = "Usage: halfpipe COMMAND [FLAG...] [--] [ARGUMENT...]\n\n";
  for (const Command& command : Commands()) {
    absl::StrAppendFormat(&text, "  %-28s%s\n", command.name + " " + command.operands,
                          command.summary);
  }
  return absl::StrCat(text, R"(
An INPUT is NAME=FILE for a .npy, .csv, .tsv or .json file, a literal such as lr=0.1 or
'ids=[3, 5]', NAME=TABLE:COLUMN,..., NAME=CHECKPOINT:TENSOR, NAME=@RESIDENT, a CHECKPOINT whose
tensors go by their own names, or for explain a type: 'NAME=f16[2, 3]'. A CHECKPOINT is a
.safetensors or .npz file, a folder with one, or a JSON object. Any file may be a pipe, or - for
stdin. Text is i64 if it holds only integers, and otherwise f32; to choose, write NAME=f16:x.csv.

  halfpipe put w weights.npy --dtype=f16
  halfpipe run 'y = gelu(x @ w.T) * gain' x=x.csv gain=0.5 --format=json

For some commands:
)",
                      Describe(CommandFlags()), "\nFor all:\n", Describe(ServerFlags()));
}

// Abseil does not tell which flags were given, nor how often.
Names GivenFlags(std::span<char* const> words) {
  Names names;
  for (const std::string_view word : words) {
    if (word == "--") break;
    const size_t start = word.find_first_not_of('-');
    if (start == 0 || start == std::string_view::npos) continue;
    names.emplace_back(word.substr(start, word.find('=') - start));
  }
  return names;
}

// Refuses a flag that would otherwise be silently ignored: one that the command does not take, or
// that is repeated.
absl::Status CheckFlags(const Command& command, const Names& given) {
  for (const std::string& name : CommandFlags()) {
    const auto count = std::ranges::count(given, name);
    if (count > 0 && std::ranges::count(command.flags, name) == 0) {
      return absl::InvalidArgumentError(absl::StrCat(command.name, " takes no --", name));
    }
    if (count > 1) return absl::InvalidArgumentError(absl::StrCat("--", name, " is given twice"));
  }
  return absl::OkStatus();
}

std::string Environment(const char* name, const char* otherwise) {
  const char* const value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

ClientOptions ReadClientOptions() {
  ClientOptions options{.token_file = absl::GetFlag(FLAGS_token_file),
                        .retry_for = absl::GetFlag(FLAGS_retry_for),
                        // The CLI keeps no state between calls, so a restart does not matter.
                        .follow_restarts = true};
  if (options.token_file.empty()) options.token = Environment("HALFPIPE_TOKEN", "");
  const TlsOptions tls{absl::GetFlag(FLAGS_tls_ca), absl::GetFlag(FLAGS_tls_cert),
                       absl::GetFlag(FLAGS_tls_key), absl::GetFlag(FLAGS_tls_server_name)};
  if (absl::GetFlag(FLAGS_tls) ||
      !absl::StrCat(tls.ca_file, tls.cert_file, tls.key_file, tls.server_name).empty()) {
    options.tls = tls;
  }
  return options;
}

absl::StatusOr<Invocation> ReadInvocation(Names arguments) {
  Invocation call{.arguments = std::move(arguments),
                  .server = absl::GetFlag(FLAGS_server),
                  .client = ReadClientOptions(),
                  .deadline = absl::Now() + absl::GetFlag(FLAGS_timeout),
                  .file = absl::GetFlag(FLAGS_file),
                  .name = absl::GetFlag(FLAGS_name),
                  .prefix = absl::GetFlag(FLAGS_prefix),
                  .out = absl::GetFlag(FLAGS_out),
                  .format = absl::GetFlag(FLAGS_format),
                  .store = absl::GetFlag(FLAGS_store),
                  .device = absl::GetFlag(FLAGS_device),
                  .stats = absl::GetFlag(FLAGS_stats),
                  .profile = absl::GetFlag(FLAGS_profile)};
  if (call.server.empty()) call.server = Environment("HALFPIPE_ADDRESS", "127.0.0.1:50051");
  if (const auto ttl = absl::GetFlag(FLAGS_ttl); ttl != absl::InfiniteDuration()) call.ttl = ttl;
  if (const std::string name = absl::GetFlag(FLAGS_dtype); !name.empty()) {
    call.dtype = ParseDType(name).value_or(DType::kBool);
    if (!IsFloat(*call.dtype)) {
      return absl::InvalidArgumentError(
          absl::StrCat("--dtype=", name,
                       " is not f16, bf16 or f32; to give text another type, write x=i32:x.csv"));
    }
  }
  if (const std::string answer = absl::GetFlag(FLAGS_header); !answer.empty()) {
    if (!absl::SimpleAtob(answer, &call.has_header.emplace())) {
      return absl::InvalidArgumentError(absl::StrCat("--header=", answer, " is not yes or no"));
    }
  }
  return call;
}

absl::Status Dispatch(const Names& words, const Names& flags) {
  const std::vector<Command> commands = Commands();
  const auto command = std::ranges::find(commands, words[0], &Command::name);
  if (command == commands.end()) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no command '", words[0], "'; see halfpipe --help"));
  }
  HP_RETURN_IF_ERROR(CheckFlags(*command, flags));
  if (words.size() - 1 < command->least_arguments || words.size() - 1 > command->most_arguments) {
    return absl::InvalidArgumentError(
        absl::StrCat("usage: halfpipe ", command->name, " ", command->operands));
  }
  HP_ASSIGN_OR_RETURN(const Invocation call, ReadInvocation({words.begin() + 1, words.end()}));
  HP_RETURN_IF_ERROR(command->run(call));
  return std::cout.flush() ? absl::OkStatus() : absl::DataLossError("cannot write to stdout");
}

int Main(int argc, char** argv) {
  CleanUpOnSignals();
  // By default glibc returns each chunk's buffers to the kernel, which halves a transfer's speed.
  mallopt(M_MMAP_THRESHOLD, 16 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  // gRPC's threads may outlast main(), and OpenSSL must not be torn down under them.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  const Names flags = GivenFlags({argv + 1, argv + argc});
  // Abseil's own --help exits with a failure status.
  if (std::ranges::count(flags, "help") + std::ranges::count(flags, "h") > 0) {
    std::cout << Usage();
    return EXIT_SUCCESS;
  }
  absl::SetFlagsUsageConfig({.version_string = [] { return "halfpipe " HALFPIPE_VERSION "\n"; }});
  const std::vector<char*> words = absl::ParseCommandLine(argc, argv);
  if (words.size() < 2) {
    std::cerr << Usage();
    return EXIT_FAILURE;
  }
  const absl::Status status = Dispatch({words.begin() + 1, words.end()}, flags);
  if (status.ok()) return EXIT_SUCCESS;
  std::cerr << "halfpipe: " << absl::StatusCodeToString(status.code()) << ": " << status.message()
            << '\n';
  if (absl::IsUnauthenticated(status)) {
    std::cerr << "Pass one of the server's tokens with --token_file=PATH, or in $HALFPIPE_TOKEN.\n";
  }
  return EXIT_FAILURE;
}

}  // namespace
}  // namespace halfpipe::cli

int main(int argc, char** argv) { return halfpipe::cli::Main(argc, argv); }
