// bench-wire COMMAND: the benchmarks' C++ clients, and the plain gRPC echo servers that are their
// baseline.
//
//   echo      serves Run and RunStream by sending back what it got
//   raw-echo  the same for Run alone, on the gRPC API that the server uses
//   call      makes 1 KiB calls; prints their median time, their number, and the number that failed
//   stream    sends --stream_mib through RunStream; prints the time

#include <grpcpp/create_channel.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/synchronization/mutex.h"
#include "halfpipe/client.h"
#include "halfpipe/half.h"
#include "halfpipe/v1/compute.grpc.pb.h"
#include "kernels/base/mutex.h"

ABSL_FLAG(std::vector<std::string>, servers, {}, "the server, or for the SDK several replicas");
ABSL_FLAG(bool, sdk, false, "call through the SDK rather than a bare stub");
ABSL_FLAG(bool, echoes, false, "expect x, not x + 1");
ABSL_FLAG(bool, callbacks, false, "echo with gRPC's callback API rather than its synchronous one");
ABSL_FLAG(int, callers, 1, "threads that call at once");
ABSL_FLAG(double, seconds, 1, "how long to call");
ABSL_FLAG(int64_t, stream_mib, 1024, "the size of the streamed tensor");

namespace halfpipe::bench {
namespace {

using absl::GetFlag;
using Service = v1::ComputeService;
constexpr int64_t kMiB = 1 << 20;

void Require(bool condition, absl::string_view problem) {
  if (condition) return;
  std::cerr << "bench-wire: " << problem << '\n';
  std::_Exit(EXIT_FAILURE);
}

double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class SynchronousEcho final : public Service::Service {
  grpc::Status Run(grpc::ServerContext* /*context*/, const v1::RunRequest* request,
                   v1::RunResponse* response) override {
    *response->mutable_outputs() = request->inputs();
    return grpc::Status::OK;
  }

  grpc::Status RunStream(
      grpc::ServerContext* /*context*/,
      grpc::ServerReaderWriter<v1::RunStreamResponse, v1::RunStreamRequest>* stream) override {
    v1::RunStreamResponse response;
    for (v1::RunStreamRequest request; stream->Read(&request); stream->Write(response)) {
      response.mutable_chunk()->Swap(request.mutable_chunk());
    }
    return grpc::Status::OK;
  }
};

class CallbackEcho final : public Service::CallbackService {
  using Reactor = grpc::ServerBidiReactor<v1::RunStreamRequest, v1::RunStreamResponse>;

  class Stream final : public Reactor {
   public:
    Stream() { StartRead(&request_); }

   private:
    void OnReadDone(bool ok) override {
      if (!ok) return Finish(grpc::Status::OK);
      response_.mutable_chunk()->Swap(request_.mutable_chunk());
      StartWrite(&response_);
    }
    void OnWriteDone(bool /*ok*/) override { StartRead(&request_); }
    void OnDone() override { delete this; }

    v1::RunStreamRequest request_;
    v1::RunStreamResponse response_;
  };

  grpc::ServerUnaryReactor* Run(grpc::CallbackServerContext* context, const v1::RunRequest* request,
                                v1::RunResponse* response) override {
    *response->mutable_outputs() = request->inputs();
    grpc::ServerUnaryReactor* const reactor = context->DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }

  Reactor* RunStream(grpc::CallbackServerContext* /*context*/) override { return new Stream; }
};

// A call on the generic completion queue API, as a stream of raw bytes. It is its own tag.
class RawEcho {
 public:
  RawEcho(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& queue)
      : service_(service), queue_(queue) {
    service.RequestCall(&context_, &stream_, &queue, &queue, this);
  }

  void OnEvent(bool ok) {
    if (ok && next_ != nullptr) return (this->*next_)();
    delete this;
  }

 private:
  void Read() {
    new RawEcho(service_, queue_);
    next_ = &RawEcho::Reply;
    stream_.Read(&message_, this);
  }

  void Reply() {
    v1::RunRequest request;
    Require(grpc::SerializationTraits<v1::RunRequest>::Deserialize(&message_, &request).ok(),
            "a malformed request");
    v1::RunResponse response;
    *response.mutable_outputs() = request.inputs();
    const grpc::Slice bytes(response.SerializeAsString());
    next_ = nullptr;
    stream_.WriteAndFinish({&bytes, 1}, {}, grpc::Status::OK, this);
  }

  grpc::AsyncGenericService& service_;
  grpc::ServerCompletionQueue& queue_;
  void (RawEcho::*next_)() = &RawEcho::Read;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter stream_{&context_};
  grpc::ByteBuffer message_;
};

std::unique_ptr<grpc::Server> Listen(grpc::ServerBuilder& builder) {
  // As in the server, gRPC does without Abseil's deadlock detection and its own statistics.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  Require(server != nullptr, "cannot listen");
  std::cout << "listening on 127.0.0.1:" << port << '\n' << std::flush;
  return server;
}

void ServeEcho() {
  SynchronousEcho synchronous;
  CallbackEcho callbacks;
  grpc::ServerBuilder builder;
  builder.RegisterService(GetFlag(FLAGS_callbacks) ? static_cast<grpc::Service*>(&callbacks)
                                                   : &synchronous);
  Listen(builder)->Wait();
}

void ServeRawEcho() {
  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  builder.RegisterAsyncGenericService(&service);
  const std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
  const std::unique_ptr<grpc::Server> server = Listen(builder);
  new RawEcho(service, *queue);
  void* tag = nullptr;
  for (bool ok = false; queue->Next(&tag, &ok);) static_cast<RawEcho*>(tag)->OnEvent(ok);
}

// The numbers from `first` on, starting again after a prime number of them.
Tensor Counting(int64_t bytes, int first) {
  constexpr int64_t kPeriod = 2039;
  Tensor tensor = Tensor::Allocate({DType::kF16, {bytes / 2}}).value();
  const std::span<Half> all = tensor.mutable_view<Half>();
  for (int64_t i = 0; i < std::ssize(all); ++i) {
    all[i] = i < kPeriod ? Half(static_cast<float>(first + i)) : all[i - kPeriod];
  }
  return tensor;
}

absl::string_view BytesOf(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.data()), static_cast<size_t>(tensor.bytes())};
}

Client Connect() {
  const std::vector<std::string> servers = GetFlag(FLAGS_servers);
  absl::StatusOr<Client> client =
      servers.size() == 1 ? Client::Connect(servers[0]) : Client::ConnectToReplicas(servers);
  Require(client.ok(), client.status().message());
  return *std::move(client);
}

std::shared_ptr<Service::Stub> BareStub() {
  return Service::NewStub(
      grpc::CreateChannel(GetFlag(FLAGS_servers).at(0), grpc::InsecureChannelCredentials()));
}

// Returns a function that makes one call, and tells whether it succeeded with the right answer.
std::function<bool()> SmallCall() {
  const Tensor x = Counting(1024, 0);
  const Tensor want = Counting(1024, GetFlag(FLAGS_echoes) ? 0 : 1);
  if (GetFlag(FLAGS_sdk)) {
    // With replicas the call uses Weights, so that it covers their upload to each replica.
    const Weights one(Counting(2, 1));
    const bool replicas = GetFlag(FLAGS_servers).size() > 1;
    return [=, client = Connect()] {
      const auto outputs = replicas ? client.Run("x + one", {{"x", x}, {"one", one}})
                                    : client.Run("x + 1", {{"x", x}});
      return outputs.ok() && BytesOf(outputs->at("result")) == BytesOf(want);
    };
  }
  return [=, stub = BareStub()] {
    v1::RunRequest request;
    request.set_program("x + 1");
    v1::Tensor& input = (*request.mutable_inputs())["x"];
    input.set_dtype("f16");
    input.add_shape(x.elements());
    input.set_data(x.data(), x.bytes());
    grpc::ClientContext context;
    v1::RunResponse response;
    return stub->Run(&context, request, &response).ok() && response.outputs_size() == 1 &&
           response.outputs().begin()->second.data() == BytesOf(want);
  };
}

// Collects the seconds that each call took, from all threads.
class CallTimes {
 public:
  void Add(double seconds) {
    const MutexLock lock(mutex_);
    times_.push_back(seconds);
  }
  std::vector<double> Take() {
    const MutexLock lock(mutex_);
    return std::move(times_);
  }

 private:
  Mutex mutex_;
  std::vector<double> times_ ABSL_GUARDED_BY(mutex_);
};

void Call() {
  const std::function<bool()> call = SmallCall();
  Require(call(), "the first call failed");
  const double end = Now() + GetFlag(FLAGS_seconds);
  CallTimes recorded;
  std::atomic<int64_t> failures = 0;
  {
    std::vector<std::jthread> callers(GetFlag(FLAGS_callers));
    for (std::jthread& caller : callers) {
      caller = std::jthread([&] {
        for (double start = Now(); start < end; start = Now()) {
          if (!call()) ++failures;
          recorded.Add(Now() - start);
        }
      });
    }
  }
  std::vector<double> times = recorded.Take();
  std::ranges::sort(times);
  std::cout << times.at(times.size() / 2) << ' ' << times.size() << ' ' << failures << '\n';
}

using OnBytes = std::function<void(absl::string_view)>;

void StreamThroughSdk(const Client& client, const Tensor& x, const OnBytes& on_bytes) {
  const auto outputs = client.RunStream("x + 1", {{"x", x}}, [&](const OutputChunk& chunk) {
    on_bytes(BytesOf(chunk.elements));
    return absl::OkStatus();
  });
  Require(outputs.ok(), outputs.status().message());
}

void StreamThroughStub(Service::Stub& stub, const Tensor& x, const OnBytes& on_bytes) {
  grpc::ClientContext context;
  const auto stream = stub.RunStream(&context);
  std::thread writer([&] {
    v1::RunStreamRequest request;
    for (int64_t offset = 0; offset < x.bytes(); offset += kMiB) {
      request.mutable_chunk()->mutable_data()->assign(BytesOf(x).data() + offset, kMiB);
      stream->Write(request);
    }
    stream->WritesDone();
  });
  for (v1::RunStreamResponse reply; stream->Read(&reply);) on_bytes(reply.chunk().data());
  writer.join();
  Require(stream->Finish().ok(), "the stream failed");
}

// The first pass checks every byte and warms both ends. The second is timed.
void Stream() {
  const Tensor x = Counting(GetFlag(FLAGS_stream_mib) * kMiB, 0);
  const Tensor want = GetFlag(FLAGS_echoes) ? x : Counting(x.bytes(), 1);
  std::function<void(const OnBytes&)> send;
  if (GetFlag(FLAGS_sdk)) {
    send = [&, client = Connect()](const OnBytes& take) { StreamThroughSdk(client, x, take); };
  } else {
    send = [&, stub = BareStub()](const OnBytes& take) { StreamThroughStub(*stub, x, take); };
  }
  double start = 0;
  for (const bool check : {true, false}) {
    int64_t received = 0;
    start = Now();
    send([&](absl::string_view bytes) {
      Require(!check || bytes == BytesOf(want).substr(received, bytes.size()), "a wrong result");
      received += std::ssize(bytes);
    });
    Require(received == x.bytes(), "a short result");
  }
  std::cout << Now() - start << '\n';
}

}  // namespace
}  // namespace halfpipe::bench

int main(int argc, char** argv) {
  namespace bench = halfpipe::bench;
  const std::vector<char*> arguments = absl::ParseCommandLine(argc, argv);
  // Keeping freed buffers in the heap doubles the echo's throughput. The SDK runs with glibc's
  // defaults, as in its users' programs.
  if (!absl::GetFlag(FLAGS_sdk)) {
    mallopt(M_MMAP_THRESHOLD, 32 * bench::kMiB);
    mallopt(M_TRIM_THRESHOLD, 1024 * bench::kMiB);
  }
  const std::map<std::string, void (*)()> commands = {{"echo", bench::ServeEcho},
                                                      {"raw-echo", bench::ServeRawEcho},
                                                      {"call", bench::Call},
                                                      {"stream", bench::Stream}};
  bench::Require(arguments.size() == 2 && commands.contains(arguments[1]),
                 "the commands are echo, raw-echo, call and stream");
  commands.at(arguments[1])();
}
