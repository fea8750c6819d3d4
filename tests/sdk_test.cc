#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <set>
#include <sstream>
#include <stdexcept>
#include <thread>

#include "absl/time/clock.h"
#include "halfpipe/client.h"
#include "tests/server_process.h"

namespace halfpipe {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr absl::Duration kPatience = absl::Seconds(60);

Tensor F16(Shape shape, const std::vector<double>& values) {
  return Tensor::FromValues({DType::kF16, std::move(shape)}, values).value();
}

Tensor Counting(int64_t count, int32_t first = 0) {
  Tensor tensor = Tensor::Allocate({DType::kI32, {count}}).value();
  std::iota(tensor.mutable_view<int32_t>().begin(), tensor.mutable_view<int32_t>().end(), first);
  return tensor;
}

bool Same(const Tensor& a, const Tensor& b) {
  return a.type() == b.type() && std::equal(a.data(), a.data() + a.bytes(), b.data());
}

std::vector<double> Values(const Tensor& tensor) {
  std::vector<double> values(tensor.elements());
  for (int64_t i = 0; i < tensor.elements(); ++i) values[i] = tensor.ValueAt(i);
  return values;
}

std::vector<double> Result(const absl::StatusOr<Outputs>& outputs) {
  return Values(outputs.value().at("result"));
}

template <typename Condition>
bool Eventually(Condition condition) {
  for (const absl::Time end = absl::Now() + kPatience; absl::Now() < end;) {
    if (condition()) return true;
    absl::SleepFor(absl::Milliseconds(10));
  }
  return false;
}

Client ConnectTo(const ServerProcess& server, ClientOptions options = {}) {
  options.retry_for = kPatience;
  return Client::Connect(server.address(), options).value();
}

class Sdk : public ::testing::Test {
 protected:
  bool BecomesIdle() const {
    return Eventually([&] { return client_.Info().value().active_runs == 0; });
  }

  ServerProcess server_;
  Client client_ = ConnectTo(server_);
};

// docs/sdk.md quotes this.
TEST_F(Sdk, ProfilesARun) {
  const Client& client = client_;
  const Tensor x = F16({2, 2}, {1, -1, 1, 1});
  std::ostringstream out;
  const auto outputs = client.Run("a = log(x)\na @ a.T", {{"x", x}}, {.profile = true});
  for (const halfpipe::KernelProfile& kernel : outputs.value().stats.kernels) {
    out << "line " << kernel.line << ": " << kernel.nan_count << " NaNs\n";
  }
  EXPECT_EQ(out.str(), "line 1: 1 NaNs\nline 2: 3 NaNs\n");

  const auto ignore = [](const OutputChunk& /*chunk*/) { return absl::OkStatus(); };
  const StreamedOutputs streamed =
      client.RunStream("x / 0", {{"x", x}}, ignore, {.profile = true}).value();
  EXPECT_EQ(streamed.stats.kernels.at(0).infinity_count, 4);
  EXPECT_THAT(client.Run("x / 0", {{"x", x}}).value().stats.kernels, IsEmpty());
}

TEST_F(Sdk, RunsOnResidentWeights) {
  ASSERT_EQ(client_.Put("w", F16({2, 2}, {1, 2, 3, 4})), absl::OkStatus());
  const Outputs outputs = client_.Run("y = relu(x @ w.T)", {{"x", F16({1, 2}, {3, -2})}}).value();
  EXPECT_TRUE(Same(outputs.at("y"), F16({1, 2}, {0, 1})));
  EXPECT_EQ(outputs.stats.device, "cpu");
  EXPECT_EQ(outputs.stats.instance_id, client_.Info().value().instance_id);
  EXPECT_NE(outputs.stats.request_id, "");

  const Explanation plan =
      client_.Explain("x @ w", {{"x", TensorType{DType::kF16, {9, 2}}}}).value();
  EXPECT_EQ(plan.outputs.at(0).type.ToString(), "f16[9, 2]");
  EXPECT_EQ(plan.kernels.size(), 1);
  EXPECT_EQ(client_.Delete({"w", "absent"}).value(), 1);
  EXPECT_TRUE(absl::IsNotFound(client_.Get("w").status()));
}

TEST_F(Sdk, ErrorsKeepTheServersWordsAndRequestId) {
  const absl::Status status = client_.Run("y = gelo(1)").status();
  EXPECT_TRUE(absl::IsInvalidArgument(status));
  EXPECT_THAT(status.ToString(), HasSubstr("1:5"));
  EXPECT_NE(RequestIdOf(status), "");
  EXPECT_THAT(client_.Put("\xff", Counting(1)).ToString(), HasSubstr("UTF-8"));
}

TEST_F(Sdk, AnyChunkSizeGivesTheSameResult) {
  for (const int64_t chunk_bytes : {8, 101, 4000, 1 << 20}) {
    const Client client = ConnectTo(server_, {.chunk_bytes = chunk_bytes});
    const Inputs inputs = {{"a", Counting(1000)}, {"b", F16({}, {5})}, {"none", Counting(0)}};
    const Outputs outputs = client.Run("y = a + i32(b); return y, none", inputs).value();
    EXPECT_TRUE(Same(outputs.at("y"), Counting(1000, 5))) << chunk_bytes;
    EXPECT_TRUE(Same(outputs.at("none"), Counting(0))) << chunk_bytes;
  }
}

TEST(SdkSizes, TensorsMayExceedTheMessageLimitEitherWay) {
  const ServerProcess server({"--max_message_size=256KiB"});
  const Client client = ConnectTo(server);
  const Tensor large = Counting(2'000'000);
  Progress last;
  ASSERT_EQ(client.Put("large", large, {.on_progress = [&](const Progress& now) { last = now; }}),
            absl::OkStatus());
  EXPECT_EQ(last.sent, large.bytes());
  EXPECT_EQ(last.to_send, large.bytes());
  EXPECT_TRUE(Same(client.Get("large").value(), large));

  // The request is small, so this tries Run first. That must not count as a step.
  ASSERT_EQ(client.Put("step", F16({}, {0})), absl::OkStatus());
  const Outputs outputs =
      client.Run("s = step + 1; y = large + 1; return s, y", {}, {.store = {{"s", "step"}}})
          .value();
  EXPECT_TRUE(Same(outputs.at("y"), Counting(2'000'000, 1)));
  EXPECT_THAT(Values(client.Get("step").value()), ElementsAre(1));
}

TEST(SdkSizes, OnlyACallThatIsTooLargeForOneMessageIsRepeatedAsAStream) {
  const ServerProcess server({"--max_message_size=256KiB", "--memory_limit=256MiB"});
  const Client client = ConnectTo(server);
  // The server numbers its RPCs in order, so a request id tells how many a call took.
  const int first = std::stoi(client.Run("1").value().stats.request_id);

  const Outputs streamed = client.Run("i32(arange(100000))").value();
  EXPECT_TRUE(Same(streamed.at("result"), Counting(100'000)));
  EXPECT_EQ(std::stoi(streamed.stats.request_id), first + 2);

  const absl::Status full =
      client.Run("i32(arange(2 ** 30))", {}, {.store = {{"result", "large"}}}).status();
  EXPECT_TRUE(absl::IsResourceExhausted(full)) << full;
  EXPECT_EQ(std::stoi(RequestIdOf(full)), first + 3);
}

TEST_F(Sdk, AnUpdateWhoseReplyIsOverGrpcsDefaultLimitIsAppliedOnce) {
  ASSERT_EQ(client_.Put("step", F16({}, {0})), absl::OkStatus());
  const absl::StatusOr<Outputs> outputs = client_.Run(
      "s = step + 1; y = i32(arange(2000000)); return s, y", {}, {.store = {{"s", "step"}}});
  ASSERT_EQ(outputs.status(), absl::OkStatus());
  EXPECT_TRUE(Same(outputs->at("y"), Counting(2'000'000)));
  EXPECT_THAT(Values(client_.Get("step").value()), ElementsAre(1));
}

TEST_F(Sdk, StreamsChunksInOrder) {
  int64_t next = 0;
  int chunks = 0;
  const auto take = [&](const OutputChunk& chunk) {
    EXPECT_EQ(chunk.output.name, "y");
    EXPECT_EQ(chunk.offset, next);
    EXPECT_TRUE(Same(chunk.elements, Counting(chunk.elements.elements(), next + 1)));
    next += chunk.elements.elements();
    ++chunks;
    return absl::OkStatus();
  };
  const StreamedOutputs summary =
      client_.RunStream("y = x + 1", {{"x", Counting(1'000'000)}}, take).value();
  EXPECT_EQ(summary.outputs.at(0).type.ToString(), "i32[1000000]");
  EXPECT_EQ(next, 1'000'000);
  EXPECT_GE(chunks, 4);
}

TEST_F(Sdk, ACallbackThatFailsOrThrowsCancelsTheCall) {
  const Program endless = "arange(2 ** 39) + 1";
  int calls = 0;
  const auto refuse = [&](const OutputChunk&) {
    ++calls;
    return absl::UnavailableError("my disk");
  };
  const absl::Status status = client_.RunStream(endless, {}, refuse).status();
  EXPECT_TRUE(absl::IsUnavailable(status));
  EXPECT_EQ(status.message(), "my disk");
  EXPECT_EQ(calls, 1);
  const auto raise = [](const OutputChunk&) -> absl::Status { throw std::domain_error("mine"); };
  EXPECT_THROW(client_.RunStream(endless, {}, raise).IgnoreError(), std::domain_error);
  EXPECT_TRUE(BecomesIdle());
}

TEST_F(Sdk, ADeadlineStopsTheWork) {
  const RunOptions options = {.deadline = absl::Now() + absl::Milliseconds(100)};
  EXPECT_TRUE(absl::IsDeadlineExceeded(
      client_.Run("sum(sin(f32(arange(2 ** 39))))", {}, options).status()));
  EXPECT_TRUE(BecomesIdle());
}

TEST_F(Sdk, ListsTimesToLiveAndDeletesByPrefix) {
  const Tensor zero = Tensor::FromValues({DType::kF32, {}}, std::vector{0.0}).value();
  ASSERT_EQ(client_.Put("old.a", zero, {.ttl = absl::Hours(2)}), absl::OkStatus());
  ASSERT_EQ(client_.Put("older", zero), absl::OkStatus());
  const std::vector<TensorInfo> infos = client_.List("old").value();
  EXPECT_EQ(absl::Ceil(infos.at(0).ttl.value_or(absl::Hours(0)), absl::Hours(1)), absl::Hours(2));
  EXPECT_EQ(infos.at(1).ttl, std::nullopt);
  EXPECT_TRUE(absl::IsInvalidArgument(client_.DeletePrefix("").status()));
  EXPECT_TRUE(absl::IsInvalidArgument(client_.GetPrefix("").status()));
  EXPECT_EQ(client_.GetPrefix("old").value().size(), 1);
  EXPECT_EQ(client_.DeletePrefix("old").value(), 1);
  EXPECT_TRUE(absl::IsNotFound(client_.GetPrefix("old").status()));
  EXPECT_EQ(client_.List("old").value().size(), 1);
}

TEST_F(Sdk, ListsAndGetsManyTensors) {
  Inputs inputs;
  RunOptions options;
  for (int i = 1000; i < 2100; ++i) {
    inputs.emplace("x" + std::to_string(i), Counting(1, i));
    options.store.emplace("x" + std::to_string(i), "many." + std::to_string(i));
  }
  ASSERT_EQ(client_.Run("0", inputs, options).status(), absl::OkStatus());
  const std::vector<TensorInfo> infos = client_.List("many.").value();
  ASSERT_EQ(infos.size(), 1100);
  EXPECT_EQ(infos.back().name, "many.2099");

  std::vector<std::string> names = {"many.1500"};
  for (const TensorInfo& info : infos) names.push_back(info.name);
  const auto tensors = client_.GetMany(names).value();
  ASSERT_EQ(tensors.size(), 1100);
  for (int i = 1000; i < 2100; ++i) {
    EXPECT_THAT(Values(tensors.at("many." + std::to_string(i))), ElementsAre(i));
  }
  EXPECT_THAT(client_.GetMany({}).value(), IsEmpty());
  EXPECT_THAT(client_.GetMany({"many.1000", "many.x"}).status().ToString(), HasSubstr("many.x"));
}

TEST_F(Sdk, ThreadsShareAClientAndItsWeights) {
  const Weights weights(Counting(500'000));
  std::vector<std::jthread> threads(8);
  for (int t = 0; t < std::ssize(threads); ++t) {
    threads[t] = std::jthread([&, t] {
      for (int i = t * 100; i < t * 100 + 20; ++i) {
        EXPECT_THAT(Result(client_.Run("w[i]", {{"w", weights}, {"i", Counting(1, i)}})),
                    ElementsAre(i));
      }
    });
  }
  threads.clear();
  EXPECT_EQ(client_.List().value().size(), 1);
}

TEST_F(Sdk, WeightsGoWhereverTheyAreMissing) {
  const Weights weights(F16({2}, {1, 2}));
  for (int round = 0; round < 2; ++round) {
    EXPECT_THAT(Result(client_.Run("w * 2", {{"w", weights}})), ElementsAre(2, 4));
    EXPECT_EQ(client_.Delete({weights.name()}).value(), 1);
  }
  EXPECT_THAT(client_.Run("w * absent", {{"w", weights}}).status().ToString(), HasSubstr("absent"));
  EXPECT_TRUE(absl::IsInvalidArgument(client_.Put(weights.name(), F16({2}, {1, 3}))));
}

TEST_F(Sdk, WeightsExpire) {
  EXPECT_EQ(Weights(Counting(1)).ttl(), absl::Hours(1));
  const Weights weights(F16({1}, {3}), absl::Milliseconds(500));
  EXPECT_THAT(Result(client_.Run("-w", {{"w", weights}})), ElementsAre(-3));
  EXPECT_TRUE(Eventually([&] { return client_.List().value().empty(); }));
  EXPECT_THAT(Result(client_.Run("-w", {{"w", weights}})), ElementsAre(-3));
}

TEST_F(Sdk, WeightsThatVanishAfterEveryUploadGoWithTheCall) {
  const Weights weights(Counting(500'000), absl::Nanoseconds(1));
  ASSERT_EQ(client_.Put("step", Counting(1)), absl::OkStatus());
  ASSERT_EQ(client_.Run("step + w[7]", {{"w", weights}}, {.store = {{"result", "step"}}}).status(),
            absl::OkStatus());
  EXPECT_THAT(Values(client_.Get("step").value()), ElementsAre(7));
}

TEST(SdkWeights, OnesThatKeepChangingDoNotFillTheServer) {
  const ServerProcess server({"--memory_limit=256MiB"});
  const Client client = ConnectTo(server);
  // 16 MiB each, and the last is the first again, which has been evicted by then.
  for (int step = 0; step <= 20; ++step) {
    const Weights weights(Counting(1 << 22, step % 20));
    ASSERT_THAT(Result(client.Run("w[0]", {{"w", weights}})), ElementsAre(step % 20));
  }
}

TEST_F(Sdk, ARestartIsReportedOnceAndNothingIsStored) {
  const std::string before = client_.Info().value().instance_id;
  server_.Restart();
  const absl::Status status = client_.Put("w", Counting(1));
  EXPECT_TRUE(IsRestart(status)) << status;
  EXPECT_THAT(status.ToString(), HasSubstr(before));
  EXPECT_THAT(client_.List().value(), IsEmpty());
  EXPECT_THAT(client_.Get("w").status().ToString(), HasSubstr("restarted"));
  EXPECT_EQ(client_.Put("w", Counting(1)), absl::OkStatus());
}

TEST_F(Sdk, AClientThatFollowsRestartsWaitsAndUploadsAgain) {
  const Client client = ConnectTo(server_, {.follow_restarts = true});
  const Inputs inputs = {{"w", Weights(F16({1}, {3}))}};
  ASSERT_THAT(Result(client.Run("w + 1", inputs)), ElementsAre(4));
  server_.Kill();
  const std::jthread caller(
      [&] { EXPECT_THAT(Result(client.Run("w + 1", inputs)), ElementsAre(4)); });
  absl::SleepFor(absl::Milliseconds(100));
  server_.Restart();
}

TEST_F(Sdk, AStreamThatHasDeliveredIsNotRepeated) {
  const Client client = ConnectTo(server_, {.follow_restarts = true});
  int starts = 0;
  const auto restart = [&](const OutputChunk& chunk) {
    if (chunk.offset > 0) return absl::OkStatus();
    if (++starts > 1) return absl::InternalError("repeated");
    server_.Restart();
    return absl::OkStatus();
  };
  EXPECT_TRUE(absl::IsUnavailable(client.RunStream("arange(2 ** 39) + 1", {}, restart).status()));
}

TEST(SdkReplicas, NoCallFailsWhenOneOfTwoIsKilled) {
  ServerProcess first;
  const ServerProcess second;
  const std::set<std::string> instances = {ConnectTo(first).Info().value().instance_id,
                                           ConnectTo(second).Info().value().instance_id};
  const Client client =
      Client::ConnectToReplicas({first.address(), second.address()}, {.chunk_bytes = 4096}).value();
  EXPECT_TRUE(absl::IsFailedPrecondition(client.Put("w", Counting(1))));
  EXPECT_TRUE(absl::IsFailedPrecondition(client.Delete({"w"}).status()));

  const Weights weights(Counting(100'000, 7));
  const auto call = [&](int count) {
    const absl::StatusOr<Outputs> outputs =
        client.Run("w[i]", {{"w", weights}, {"i", Counting(count)}});
    EXPECT_EQ(outputs.status(), absl::OkStatus());
    if (!outputs.ok()) return std::string();
    EXPECT_TRUE(Same(outputs->at("result"), Counting(count, 7)));
    return outputs->stats.instance_id;
  };
  std::set<std::string> seen;
  EXPECT_TRUE(Eventually([&] { return seen.insert(call(1)).second && seen == instances; }));

  std::atomic<int> calls = 0;
  std::vector<std::jthread> threads(8);
  for (int t = 0; t < std::ssize(threads); ++t) {
    // Half of them stream.
    threads[t] = std::jthread([&, t](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++calls) call(t % 2 == 0 ? 10 : 10'000);
    });
  }
  EXPECT_TRUE(Eventually([&] { return calls > 200; }));
  first.Kill();
  EXPECT_TRUE(Eventually([&, enough = calls + 400] { return calls > enough; }));
  threads.clear();

  first.Restart();
  EXPECT_TRUE(Eventually([&] { return !instances.contains(call(1)); }));
}

TEST(SdkReplicas, CallsLeaveADrainingReplicaWhileItsStreamFinishes) {
  const ServerProcess first;
  const ServerProcess second;
  const std::string first_id = ConnectTo(first).Info().value().instance_id;
  const std::string second_id = ConnectTo(second).Info().value().instance_id;
  const Client client = Client::ConnectToReplicas({first.address(), second.address()}).value();
  const Inputs inputs = {{"w", Weights(Counting(2))}};
  const auto answering = [&] { return client.Run("w + 1", inputs).value().stats.instance_id; };
  ASSERT_TRUE(Eventually([&] { return answering() == first_id; }));
  ASSERT_TRUE(Eventually([&] { return answering() == second_id; }));

  // The stream is far longer than the buffers on its way, so it is running during this callback.
  constexpr int64_t kElements = int64_t{1} << 24;
  int64_t received = 0;
  std::string staying;
  const auto drain_its_replica = [&](const OutputChunk& chunk) {
    received += chunk.elements.elements();
    if (chunk.offset > 0) return absl::OkStatus();
    const bool on_first = ConnectTo(first).Info().value().active_runs > 0;
    const ServerProcess& leaving = on_first ? first : second;
    staying = on_first ? second_id : first_id;
    leaving.Drain();
    const ClientOptions once = {.retry_for = absl::ZeroDuration()};
    EXPECT_TRUE(Eventually([&] { return !CheckHealth(leaving.address(), once).ok(); }));
    // Calls at the same time, since one alone would go to the idle replica in any case.
    std::vector<std::jthread> threads(4);
    for (std::jthread& thread : threads) {
      thread = std::jthread([&] {
        for (int i = 0; i < 50; ++i) EXPECT_EQ(answering(), staying);
      });
    }
    return absl::OkStatus();
  };
  const auto summary = client.RunStream("arange(2 ** 24) + 1", {}, drain_its_replica);
  ASSERT_EQ(summary.status(), absl::OkStatus());
  EXPECT_NE(summary->stats.instance_id, staying);
  EXPECT_EQ(received, kElements);
  for (int i = 0; i < 4; ++i) EXPECT_EQ(answering(), staying);
}

TEST(SdkTokens, AChangedFileIsUsedWithNoFailedCall) {
  const std::string path = ::testing::TempDir() + "halfpipe-token-" + std::to_string(getpid());
  std::ofstream(path) << "first\n";
  ServerProcess server({"--token_file=" + path});
  const Client client = ConnectTo(server, {.token_file = path, .follow_restarts = true});
  std::ofstream(path) << "second\n";
  server.Restart();
  EXPECT_EQ(client.List().status(), absl::OkStatus());
  EXPECT_TRUE(
      absl::IsUnauthenticated(Client::Connect(server.address(), {.token = "first"}).status()));
  EXPECT_THAT(Client::Connect(server.address()).status().ToString(), HasSubstr("`token_file`"));
  std::filesystem::remove(path);
}

// One certificate is the authority, the server's and the client's. Each end has its own copies.
class SdkTls : public ::testing::Test {
 protected:
  SdkTls() {
    std::filesystem::create_directories(folder_);
    Renew();
  }
  ~SdkTls() override { std::filesystem::remove_all(folder_); }

  void Renew() const {
    const std::string command =
        "cd '" + folder_ +
        "' && openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -out server.crt -keyout server.key 2>/dev/null "
        "&& cp server.crt ca.crt && cp server.crt client.crt && cp server.key client.key";
    ASSERT_EQ(std::system(command.c_str()), 0);
  }

  const std::string folder_ = ::testing::TempDir() + "halfpipe-tls-" + std::to_string(getpid());
  const TlsOptions tls_ = {folder_ + "/ca.crt", folder_ + "/client.crt", folder_ + "/client.key"};
  const std::vector<std::string> server_flags_ = {"--tls_cert=" + folder_ + "/server.crt",
                                                  "--tls_key=" + folder_ + "/server.key",
                                                  "--tls_client_ca=" + folder_ + "/server.crt"};
};

TEST_F(SdkTls, ReplacedCertificatesAreUsedForTheNextConnection) {
  ServerProcess server(server_flags_);
  const Client client = ConnectTo(server, {.tls = tls_, .follow_restarts = true});
  Renew();
  server.Restart();
  EXPECT_EQ(client.List().status(), absl::OkStatus());
  EXPECT_EQ(Client::ConnectToReplicas({server.address()}, {.tls = tls_}).status(),
            absl::OkStatus());
}

TEST_F(SdkTls, TheLastGoodFilesOutlastEmptyAndBrokenOnes) {
  ServerProcess server(server_flags_);
  std::string warning;
  const Client client = ConnectTo(
      server, {.tls = tls_, .follow_restarts = true, .on_warning = [&](const std::string& line) {
                 warning = line;
               }});
  // A warning names the first fault, so the files break in the reverse of the order of reading.
  for (const auto& [path, size] :
       {std::pair{tls_.ca_file, 200}, {tls_.key_file, 0}, {tls_.cert_file, 0}}) {
    std::filesystem::resize_file(path, size);
    const std::string& broken = path;
    EXPECT_TRUE(Eventually([&] { return client.List().ok() && warning.starts_with(broken); }));
    EXPECT_THAT(warning, HasSubstr("last good"));
    server.Restart();
    EXPECT_EQ(client.List().status(), absl::OkStatus());
    EXPECT_THAT(Client::Connect(server.address(), {.tls = tls_}).status().ToString(),
                HasSubstr(path));
  }
}

TEST_F(Sdk, ConnectRefusesBadOptionsAndAnAbsentServer) {
  for (const ClientOptions& options : std::vector<ClientOptions>{
           {.chunk_bytes = 0}, {.token = "a\nb"}, {.tls = TlsOptions{.cert_file = "alone.crt"}}}) {
    EXPECT_TRUE(absl::IsInvalidArgument(Client::Connect(server_.address(), options).status()));
  }
  EXPECT_TRUE(absl::IsInvalidArgument(Client::ConnectToReplicas({}).status()));
  // Each but the first would lead to this very server if it were taken loosely.
  const int port = std::stoi(server_.address().substr(server_.address().find(':') + 1));
  for (const std::string& address : {std::string(), "127.0.0.1:" + std::to_string(port + 65536),
                                     "dns:///" + server_.address()}) {
    EXPECT_TRUE(absl::IsInvalidArgument(Client::Connect(address).status())) << address;
    EXPECT_TRUE(absl::IsInvalidArgument(Client::ConnectToReplicas({address}).status())) << address;
  }
  server_.Kill();
  const absl::Status status =
      Client::Connect(server_.address(), {.retry_for = absl::ZeroDuration()}).status();
  EXPECT_TRUE(absl::IsUnavailable(status));
  EXPECT_THAT(status.ToString(), HasSubstr(server_.address()));
}

}  // namespace
}  // namespace halfpipe
