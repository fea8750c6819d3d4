#include "server/rpc/server.h"

#include <grpc/grpc.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <iterator>
#include <list>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/base/mutex.h"
#include "kernels/base/status_macros.h"
#include "proto/rpc.h"
#include "server/net/call_queue.h"
#include "server/net/lingering_close.h"
#include "server/net/listener.h"
#include "server/net/receive_limiter.h"
#include "server/net/tls_credentials.h"
#include "server/net/token_file.h"
#include "server/rpc/reactor.h"
#include "server/rpc/services.h"
#include "server/store/names.h"
#include "server/telemetry/log.h"

namespace halfpipe {
namespace {

// The most calls that one connection may have open outside the memory budget. Status, health and
// listing calls are outside it, so that they work on a full server.
constexpr int kMostFreeCalls = 256;

void SetLimits(grpc::ServerBuilder& builder, const Host& host, absl::Duration keepalive_time) {
  builder.SetMaxReceiveMessageSize(static_cast<int>(host.max_message_bytes));
  // Compression is off because gRPC decompresses a whole message before it checks the size, so a
  // small message could exhaust the memory.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  // Nothing reads channelz's statistics, which every call would update.
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  // Keepalive pings detect dead peers. Clients are told that they may ping every 10 s; allowing 5 s
  // keeps a slightly early ping from drawing a GOAWAY.
  const auto keepalive_ms = static_cast<int>(absl::ToInt64Milliseconds(keepalive_time));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, keepalive_ms);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, keepalive_ms);
  builder.AddChannelArgument(kPingTimeoutArgument, keepalive_ms);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
}

void SetTcpOptions(int socket, absl::Duration keepalive_time) {
  const int on = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  // Keepalive pings queue behind data that a dead peer never acknowledges, so TCP needs a timeout
  // of its own.
  const auto timeout_ms = static_cast<int>(absl::ToInt64Milliseconds(keepalive_time));
  setsockopt(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &timeout_ms, sizeof(timeout_ms));
}

// With several, the thread that finds an event first wakes another to take over the polling, which
// slows a small call by a tenth. So a small machine gets only one.
int RpcThreads(Host& host) {
  return std::clamp(host.engine.dispatcher().cpu().device.description().parallelism / 2, 1, 16);
}

absl::string_view HeaderOf(const grpc::ServerContext& context, const char* key) {
  const auto found = context.client_metadata().find(key);
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

class GrpcServer final : public Server {
 public:
  GrpcServer(Host& host, Options options)
      : host_(host), options_(std::move(options)), limiter_(host.engine.budget()) {
    std::vector<Method> methods;
    for (const auto& service : {ComputeMethods(), InferenceMethods(), HealthMethods()}) {
      methods.insert(methods.end(), service.begin(), service.end());
    }
    for (const auto& some : {methods, ReflectionMethods(methods)}) {
      for (const Method& method : some) methods_.emplace("/" + method.name, method);
    }
  }

  ~GrpcServer() override {
    if (server_ == nullptr) return;
    for (const auto& call : OpenCalls(kNever)) {
      call->Finish(absl::UnavailableError("the server is draining, and --drain_time has passed"));
    }
    StopAccepting();
    // Clients get half a second to receive that status, and then their calls are cancelled.
    const std::future_status stopped = shutdown_.wait_for(std::chrono::milliseconds(500));
    StopLingering();
    if (stopped != std::future_status::ready) grpc_server_cancel_all_calls(server_->c_server());
    shutdown_.wait();
    queue_.reset();  // first, since its last calls still use the server
    server_.reset();
    CloseLingeringSockets();
  }

  absl::Status Listen() {
    HP_ASSIGN_OR_RETURN(const auto credentials, ReadCredentials());
    absl::StatusOr<std::unique_ptr<Listener>> listener = Listener::Open(options_.addresses);
    if (!listener.ok()) {
      return absl::UnavailableError(absl::StrCat("cannot listen at --listen=", options_.listen,
                                                 ": ", listener.status().message()));
    }
    listener_ = *std::move(listener);
    absl::string_view address = options_.listen;
    const bool is_chosen = listener_->port() != 0 && absl::ConsumeSuffix(&address, ":0");
    address_ = is_chosen ? absl::StrCat(address, ":", listener_->port()) : options_.listen;

    grpc::ServerBuilder builder;
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, credentials);
    queue_ = std::make_unique<CallQueue>(builder, [this](CallStream& stream) { Accept(stream); });
    SetLimits(builder, host_, options_.keepalive_time);
    builder.SetResourceQuota(limiter_.quota());
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) return absl::InternalError("gRPC did not start");
    queue_->Start(RpcThreads(host_));
    listener_->Start([this](int socket, const SocketAddress& peer) { Connect(socket, peer); });
    return absl::OkStatus();
  }

  void StopAccepting() override {
    if (shutdown_.valid()) return;
    Tick();
    listener_.reset();
    StartLingering();
    queue_->StopAwaitingCalls();
    // Shutdown() sends GOAWAY and blocks until the last connection has closed, so it gets a thread.
    shutdown_ = std::async(std::launch::async, [this] { server_->Shutdown(); });
  }

  const std::string& address() const override { return address_; }

  bool has_work() const override {
    const MutexLock lock(mutex_);
    return std::ranges::any_of(
        calls_, [](const auto& call) { return call->method().access == Method::Access::kWork; });
  }

  void Tick() override {
    const double now = Now();
    for (const auto& call : OpenCalls(now)) call->EndAsOverdue(now);
    if (tls_) tls_->Current();  // so that a broken file is reported before a client comes
    if (tokens_) {
      const absl::Status read = tokens_->Read();
      if (std::exchange(tokens_status_, read) != read && !read.ok()) {
        Log(LogLevel::kWarning, read.message());
      }
    }
    // Notify on every tick of a drain, because a call that was still opening may have missed the
    // last notification.
    const absl::Status health = host_.health();
    if (std::exchange(health_, health) != health || host_.phase == Phase::kDraining) {
      for (const auto& call : OpenCalls(kNever)) call->NotifyHealthChanged();
    }
  }

 private:
  absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> ReadCredentials() {
    if (!options_.token_file.empty()) {
      HP_RETURN_IF_ERROR(tokens_.emplace(options_.token_file).Read());
    }
    if (options_.tls.certificate.empty()) return grpc::InsecureServerCredentials();
    const auto warn = [](const std::string& line) { Log(LogLevel::kWarning, line); };
    HP_ASSIGN_OR_RETURN(tls_, TlsReloader::Open(options_.tls, warn));
    return TlsCredentials(tls_);
  }

  void Connect(int socket, const SocketAddress& peer) {
    if (!peer.is_unix()) SetTcpOptions(socket, options_.keepalive_time);
    limiter_.AddConnection(socket, peer);
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
    connection.fd = socket;
    acceptor_->HandleNewConnection(&connection);
  }

  void Accept(CallStream& stream) {
    const auto found = methods_.find(stream.context().method());
    const Method& method = found == methods_.end() ? unknown_method_ : found->second;
    const auto reactor = std::make_shared<Reactor>(host_, limiter_, stream, method,
                                                   ++last_request_id_, options_.max_run_time);
    absl::Status refusal = Admit(stream.context(), method);
    const uint64_t client = reactor->caller().client;
    const bool is_free = !method.is_charged;
    MutexLock lock(mutex_);
    const auto place = calls_.insert(calls_.end(), reactor);
    if (is_free && ++free_calls_[client] > kMostFreeCalls) {
      refusal.Update(absl::ResourceExhaustedError(
          absl::StrCat("this connection has ", kMostFreeCalls,
                       " calls open that run no program, which is the limit")));
    }
    lock.Unlock();
    reactor->Open(std::move(refusal), [this, place, client, is_free] {
      const MutexLock done_lock(mutex_);
      calls_.erase(place);
      if (is_free && --free_calls_[client] == 0) free_calls_.erase(client);
    });
  }

  absl::Status Admit(const grpc::GenericServerContext& context, const Method& method) const {
    if (method.access == Method::Access::kHealth) return absl::OkStatus();
    if (tokens_ && !tokens_->Accepts(HeaderOf(context, "authorization"))) {
      return absl::UnauthenticatedError(
          "this server needs the header `authorization: Bearer TOKEN` with a token that it knows");
    }
    if (&method == &unknown_method_) {
      return absl::UnimplementedError(
          absl::StrCat("there is no method ", Quoted(context.method())));
    }
    const absl::string_view instance = HeaderOf(context, kInstanceIdKey);
    if (!instance.empty() && instance != host_.instance_id) {
      return absl::FailedPreconditionError(
          absl::StrCat("the call is for the server instance ", Quoted(instance), ", but this is ",
                       Quoted(host_.instance_id), ", which has other resident tensors"));
    }
    return method.access == Method::Access::kWork ? host_.CheckPhase() : absl::OkStatus();
  }

  // The open calls whose time limit is at most `time`. kNever gives all of them.
  std::vector<std::shared_ptr<Reactor>> OpenCalls(double time) const {
    const MutexLock lock(mutex_);
    std::vector<std::shared_ptr<Reactor>> calls;
    std::ranges::copy_if(calls_, std::back_inserter(calls),
                         [time](const auto& call) { return call->time_limit() <= time; });
    return calls;
  }

  Host& host_;
  const Options options_;
  std::unordered_map<std::string, Method> methods_;
  const Method unknown_method_{"unknown"};
  std::optional<TokenFile> tokens_;
  absl::Status tokens_status_;
  std::shared_ptr<TlsReloader> tls_;
  absl::Status health_;
  std::string address_;
  ReceiveLimiter limiter_;
  std::atomic<uint64_t> last_request_id_ = 0;
  mutable Mutex mutex_;
  std::list<std::shared_ptr<Reactor>> calls_ ABSL_GUARDED_BY(mutex_);
  std::unordered_map<uint64_t, int> free_calls_ ABSL_GUARDED_BY(mutex_);  // by client
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  std::unique_ptr<CallQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<Listener> listener_;
  std::future<void> shutdown_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Host& host, const Options& options) {
  // Never undone: after a stalled write, shutting the library down can wait 10 s for its poller.
  grpc_init();
  auto server = std::make_unique<GrpcServer>(host, options);
  HP_RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace halfpipe
