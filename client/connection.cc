#include "client/connection.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/wrappers.pb.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/time/clock.h"
#include "client/address.h"
#include "halfpipe/v1/compute.grpc.pb.h"
#include "kernels/base/check.h"
#include "proto/rpc.h"

namespace halfpipe {
namespace {

using Stub = v1::ComputeService::Stub;

std::shared_ptr<grpc::ChannelCredentials> Credentials(const TlsPem* pem) {
  if (pem == nullptr) return grpc::InsecureChannelCredentials();
  // With no authorities, gRPC trusts the system's.
  return grpc::SslCredentials({pem->ca, pem->key, pem->certificate});
}

grpc::ChannelArguments Arguments(const std::string& address, const std::string& authority,
                                 const ChannelSecurity& security) {
  grpc::ChannelArguments arguments;
  // No limit of our own. The server refuses an oversized reply before it stores anything, whereas a
  // limit here would fail a call that has already stored.
  arguments.SetMaxReceiveMessageSize(kMaxReplyBytes);
  if (!MayUseProxy(address)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Keepalive pings detect a dead server. The server allows one every 10 seconds.
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, 20'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  arguments.SetInt(kPingTimeoutArgument, 20'000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // gRPC's default reconnect backoff grows to two minutes, far longer than a restart takes.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_DNS_MIN_TIME_BETWEEN_RESOLUTIONS_MS, 1000);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);  // its statistics cost each call some time
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  const bool renamed = !security.server_name.empty();
  if (const std::string& name = renamed ? security.server_name : authority; !name.empty()) {
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, name);
    // gRPC sends this name unchanged as the TLS server name (SNI), which must have no port.
    if (security.tls) {
      arguments.SetSslTargetNameOverride(renamed ? name : name.substr(0, name.rfind(':')));
    }
  }
  return arguments;
}

void Address(const Envelope& envelope, grpc::ClientContext& context) {
  if (envelope.deadline != absl::InfiniteFuture()) {
    context.set_deadline(absl::ToChronoTime(envelope.deadline));
  }
  if (!envelope.token.empty()) context.AddMetadata("authorization", "Bearer " + envelope.token);
  if (!envelope.required_instance.empty()) {
    context.AddMetadata(kInstanceIdKey, envelope.required_instance);
  }
}

absl::Status Conclude(const grpc::Status& status, const grpc::ClientContext& context,
                      Envelope& envelope) {
  const Trailers& trailers = context.GetServerTrailingMetadata();
  for (const auto& [key, value] : trailers) {
    if (key == kInstanceIdKey) envelope.instance_id.assign(value.data(), value.size());
    if (key == kRequestIdKey) envelope.request_id.assign(value.data(), value.size());
  }
  absl::Status result = FromGrpc(status);
  envelope.try_stream = ShouldTryStream(result, trailers);
  return result;
}

auto MethodFor(const v1::RunRequest&) { return &Stub::Run; }
auto MethodFor(const v1::ExplainRequest&) { return &Stub::Explain; }
auto MethodFor(const v1::ListTensorsRequest&) { return &Stub::ListTensors; }
auto MethodFor(const v1::DeleteTensorsRequest&) { return &Stub::DeleteTensors; }
auto MethodFor(const v1::GetServerInfoRequest&) { return &Stub::GetServerInfo; }

// The tag and length that stand before a field's bytes on the wire.
std::string FieldHeading(uint32_t field, size_t length) {
  constexpr uint32_t kLengthDelimited = 2;
  std::string heading;
  {
    google::protobuf::io::StringOutputStream stream(&heading);
    google::protobuf::io::CodedOutputStream coder(&stream);
    coder.WriteTag(field << 3 | kLengthDelimited);
    coder.WriteVarint64(length);
  }
  return heading;
}

grpc::ByteBuffer StartMessage(const v1::RunRequest& start) {
  const std::string body = start.SerializeAsString();
  const grpc::Slice slice(FieldHeading(v1::RunStreamRequest::kStartFieldNumber, body.size()) +
                          body);
  return {&slice, 1};
}

// The buffer refers to the tensor's memory, so the elements reach the socket without a copy.
grpc::ByteBuffer ChunkMessage(const std::string& name, int64_t offset, const Tensor& elements) {
  v1::Chunk chunk;
  chunk.set_name(name);
  chunk.set_offset(offset);
  const auto bytes = static_cast<size_t>(elements.bytes());
  const std::string fields =
      chunk.SerializeAsString() + FieldHeading(v1::Chunk::kDataFieldNumber, bytes);
  auto* const owner = new Tensor(elements);
  const std::array slices = {
      grpc::Slice(FieldHeading(v1::RunStreamRequest::kChunkFieldNumber, fields.size() + bytes) +
                  fields),
      grpc::Slice(
          owner->mutable_data(), bytes, [](void* tensor) { delete static_cast<Tensor*>(tensor); },
          owner)};
  return {slices.data(), slices.size()};
}

// Keeps one write and one read in flight until the server ends the call.
class Pump {
 public:
  Pump(const std::shared_ptr<grpc::Channel>& channel, grpc::ClientContext& context,
       const StreamedCall& call)
      : context_(context), call_(call), sent_(call.uploads.size()) {
    stream_ =
        grpc::TemplatedGenericStub<grpc::ByteBuffer, v1::RunStreamResponse>(channel).PrepareCall(
            &context, "/halfpipe.v1.ComputeService/RunStream", &queue_);
  }

  // Operations are still pending only if a callback has thrown.
  ~Pump() {
    if (pending_ > 0) context_.TryCancel();
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  grpc::Status Run() {
    stream_->StartCall(Expect(started_));
    HandleEvents();
    stream_->Finish(&status_, Expect(ended_));
    HandleEvents();
    return status_;
  }

  // The error of `on_reply`, if that ended the call.
  const absl::Status& refusal() const { return refusal_; }

 private:
  using Handler = void (Pump::*)();

  void* Expect(Handler& handler) {
    ++pending_;
    return static_cast<void*>(&handler);
  }

  void HandleEvents() {
    while (pending_ > 0) {
      void* tag = nullptr;
      bool ok = false;
      if (!queue_.Next(&tag, &ok)) return;
      --pending_;
      // An operation fails only when the call is over, and Finish() then says why.
      const Handler handler = *static_cast<Handler*>(tag);
      if (ok && handler != nullptr && refusal_.ok()) (this->*handler)();
    }
  }

  void OnStarted() {
    stream_->Write(StartMessage(call_.start), Expect(written_));
    stream_->Read(&reply_, Expect(read_));
  }

  void OnWritten() {
    if (bytes_in_flight_ > 0) call_.on_sent(bytes_in_flight_);
    const size_t next = NextUpload();
    if (next == sent_.size()) return stream_->WritesDone(Expect(ended_));
    const auto& [name, tensor] = call_.uploads[next];
    const int64_t count =
        std::min(tensor.elements() - sent_[next], call_.chunk_bytes / SizeOf(tensor.dtype()));
    HP_DCHECK(count > 0);  // Router keeps `chunk_bytes` at one element or more.
    const Tensor elements = tensor.Slice(sent_[next], {count});
    stream_->Write(ChunkMessage(name, sent_[next], elements), Expect(written_));
    sent_[next] += count;
    bytes_in_flight_ = elements.bytes();
  }

  void OnRead() {
    refusal_ = call_.on_reply(reply_);
    if (!refusal_.ok()) return context_.TryCancel();
    stream_->Read(&reply_, Expect(read_));
  }

  // Chooses the input to send a chunk of next, or returns sent_.size() if all are sent. The server
  // can compute rows once it has all the weights and those rows of the other inputs. Weights seldom
  // have as many rows as the batch, so inputs with fewer rows go first, and inputs with equally
  // many advance together.
  size_t NextUpload() const {
    size_t best = sent_.size();
    std::pair<int64_t, double> best_rank;
    for (size_t i = 0; i < sent_.size(); ++i) {
      const Tensor& tensor = call_.uploads[i].tensor;
      if (sent_[i] == tensor.elements()) continue;
      const std::pair<int64_t, double> rank = {
          tensor.shape().empty() ? 0 : tensor.shape()[0],
          static_cast<double>(sent_[i]) / static_cast<double>(tensor.elements())};
      if (best == sent_.size() || rank < best_rank) {
        best = i;
        best_rank = rank;
      }
    }
    return best;
  }

  // The addresses of these members are the completion queue's tags.
  Handler started_ = &Pump::OnStarted;
  Handler written_ = &Pump::OnWritten;
  Handler read_ = &Pump::OnRead;
  Handler ended_ = nullptr;

  grpc::ClientContext& context_;
  const StreamedCall& call_;
  grpc::CompletionQueue queue_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<grpc::ByteBuffer, v1::RunStreamResponse>> stream_;
  v1::RunStreamResponse reply_;
  grpc::Status status_;
  absl::Status refusal_;
  // How many elements of each upload have been sent.
  std::vector<int64_t> sent_;
  int64_t bytes_in_flight_ = 0;
  int pending_ = 0;
};

}  // namespace

struct Connection::Channel {
  // Null for plain text.
  std::shared_ptr<const TlsPem> pem;
  std::shared_ptr<grpc::Channel> channel;
  Stub stub{channel};
};

Connection::Connection(std::string address, std::string authority, ChannelSecurity security)
    : address_(std::move(address)),
      authority_(std::move(authority)),
      security_(std::move(security)) {}

Connection::~Connection() = default;

std::shared_ptr<Connection::Channel> Connection::CurrentChannel() const {
  const MutexLock lock(mutex_);
  const std::shared_ptr<const TlsPem> pem = security_.tls ? security_.tls->Current() : nullptr;
  if (channel_ == nullptr ||
      (channel_->pem != pem &&
       channel_->channel->GetState(/*try_to_connect=*/false) != GRPC_CHANNEL_READY)) {
    channel_ = std::make_shared<Channel>(
        Channel{pem, grpc::CreateCustomChannel(address_, Credentials(pem.get()),
                                               Arguments(address_, authority_, security_))});
  }
  return channel_;
}

bool Connection::Connected() const {
  return CurrentChannel()->channel->GetState(/*try_to_connect=*/true) == GRPC_CHANNEL_READY;
}

void Connection::PauseUntil(absl::Time time) const {
  // gRPC polls a connecting socket only while some thread is blocked in gRPC, so wait there.
  if (Connected()) {
    absl::SleepFor(time - absl::Now());
  } else {
    CurrentChannel()->channel->WaitForConnected(absl::ToChronoTime(time));
  }
}

template <typename Request, typename Response>
absl::Status Connection::Call(Envelope& envelope, const Request& request,
                              Response& response) const {
  grpc::ClientContext context;
  Address(envelope, context);
  const grpc::Status status =
      (CurrentChannel()->stub.*MethodFor(request))(&context, request, &response);
  return Conclude(status, context, envelope);
}

template absl::Status Connection::Call(Envelope&, const v1::RunRequest&, v1::RunResponse&) const;
template absl::Status Connection::Call(Envelope&, const v1::ExplainRequest&,
                                       v1::ExplainResponse&) const;
template absl::Status Connection::Call(Envelope&, const v1::ListTensorsRequest&,
                                       v1::ListTensorsResponse&) const;
template absl::Status Connection::Call(Envelope&, const v1::DeleteTensorsRequest&,
                                       v1::DeleteTensorsResponse&) const;
template absl::Status Connection::Call(Envelope&, const v1::GetServerInfoRequest&,
                                       v1::GetServerInfoResponse&) const;

absl::Status Connection::Stream(Envelope& envelope, const StreamedCall& call) const {
  grpc::ClientContext context;
  Address(envelope, context);
  Pump pump(CurrentChannel()->channel, context, call);
  const absl::Status status = Conclude(pump.Run(), context, envelope);
  return pump.refusal().ok() ? status : pump.refusal();
}

absl::Status Connection::CheckHealth(Envelope& envelope, const std::string& service) const {
  // These match the health protocol's messages on the wire. Generating those here would clash
  // with a program that links its own.
  using Request = google::protobuf::StringValue;
  using Response = google::protobuf::Int32Value;
  constexpr int kServing = 1;

  grpc::ClientContext context;
  Address(envelope, context);
  Request request;
  request.set_value(service);
  grpc::CompletionQueue queue;
  const auto call =
      grpc::TemplatedGenericStub<Request, Response>(CurrentChannel()->channel)
          .PrepareUnaryCall(&context, "/grpc.health.v1.Health/Check", request, &queue);
  Response response;
  grpc::Status status;
  call->StartCall();
  call->Finish(&response, &status, &status);
  queue.Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue.Next(&tag, &ok);) {
  }
  if (!status.ok() || response.value() == kServing) return FromGrpc(status);
  return absl::UnavailableError(
      "the server is NOT_SERVING: it is loading, draining or without its GPU");
}

}  // namespace halfpipe
