// The part of DeviceSuite that runs jobs of different sizes as a cohort.
#include <gmock/gmock.h>

#include <atomic>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "kernels/runtime/cohort.h"
#include "kernels/runtime/testing/counting_device.h"
#include "kernels/runtime/testing/device_suite.h"

namespace halfpipe {
namespace {

constexpr int64_t kDepth = 136;
constexpr int64_t kLines = 211;

// Jobs of one program. `x` and `ids` are each job's own, and the weights are resident.
class Company {
 public:
  // Integers have exact sums, so their results do not depend on the order of summing.
  Company(Device& device, std::string text, bool integers)
      : device(device), text_(std::move(text)), integers_(integers) {
    for (const auto& [name, type] : {std::pair("w", TensorType{DType::kF16, {kLines, kDepth}}),
                                     std::pair("v", TensorType{DType::kF16, {kLines, kDepth}}),
                                     std::pair("b", TensorType{DType::kBf16, {kLines, kDepth}})}) {
      weights_[name] = Random(type);
    }
    weights_["w8"] = RandomIntegers({DType::kI8, {kLines, kDepth}}, ++seed_, /*most=*/128);
    for (const auto& [name, weight] : weights_) handles_[name] = TensorHandle(weight);
  }

  // Returns the member's number.
  int Add(int64_t rows, double id = 0) {
    NamedTensors inputs = weights_;
    inputs["x"] = Random({DType::kF16, {rows, kDepth}});
    inputs["ids"] = Tensor::FromValues({DType::kI32, {rows, 1}}, std::vector(rows, id)).value();
    Job& job = jobs_.emplace_back(MakeJob(text_, inputs).value());
    for (size_t index = 0; index < job.arguments.size(); ++index) {
      const auto weight = handles_.find(job.plan->bindings[index].name);
      if (weight != handles_.end()) job.arguments[index] = {weight->second, /*resident=*/true};
    }
    const JobProgress::Events events{[this] { cohort.NoteWork(); }};
    cohort.Add({members.emplace_back(std::make_shared<Execution>(device, job, events)),
                [this] { ++left; }});
    return static_cast<int>(members.size()) - 1;
  }

  void Finish() {
    const auto work = [&](int worker) {
      while (cohort.RunTile(worker) != TileResult::kFinished) std::this_thread::yield();
    };
    std::vector<std::jthread> threads;
    for (int worker = 1; worker < device.description().parallelism; ++worker) {
      threads.emplace_back(work, worker);
    }
    work(0);
  }

  void ExpectAsAlone(int member) {
    ASSERT_TRUE(members[member]->status().ok()) << members[member]->status();
    const NamedTensors alone = RunJob(device, jobs_[member]).value();
    for (int index = 0; const Plan::Output& output : jobs_[member].plan->outputs) {
      EXPECT_EQ(
          FirstDifference(members[member]->result(index++).Host().value(), alone.at(output.name)),
          "")
          << output.name << " of member " << member;
    }
  }

  CountingDevice device;
  Cohort cohort{device, [] {}};
  std::vector<std::shared_ptr<Execution>> members;
  std::atomic<int> left = 0;

 private:
  Tensor Random(const TensorType& type) {
    return integers_ ? RandomIntegers(type, ++seed_, /*most=*/1) : RandomReals(type, ++seed_);
  }

  const std::string text_;
  const bool integers_;
  uint64_t seed_ = 0;
  NamedTensors weights_;
  std::map<std::string, TensorHandle> handles_;
  std::vector<Job> jobs_;
};

constexpr const char* kTwoLayers = "h = f16(relu(x @ w.T)); y = f32(h @ v) + x";

}  // namespace

TEST_P(DeviceSuite, ACohortSharesWeightsAndChangesNoResult) {
  for (const char* text : {
           kTwoLayers,
           "p = x @ w.T; q = x @ v.T; r = x @ b.T; return p, q, r",
           "y = f32(w @ x.T) * 2",
           "y = (x @ f16(w8).T) * w[:, 0]",
           "y = f32(f16(u8(x * 99)) @ w.T)",
           "y = f32(f16(w8) @ f16(i8(x * 99)).T)",
           "y = x[:, 8:] @ b[3:200, 8:].T",
           "y = concat([x[:, 70:], x[:, :70]], axis=1) @ w.T",
           "y = reshape(concat([x, x * 2]), [2, -1, 136])[::-1] @ w.T",
           "y, at = topk(f32(x @ w.T), 5); return y, at",
           "y, at = topk(f32(w @ x.T).T, 5); return y, at",
       }) {
    SCOPED_TRACE(text);
    Company company(device(), text, !GetParam().keeps_bits_in_company);
    for (const int rows : {1, 3, 1, 7}) company.Add(rows);
    company.Finish();
    EXPECT_EQ(company.left, 4);
    EXPECT_GE(company.device.joint_passes, 1);
    EXPECT_EQ(company.device.joined_members, 4 * company.device.joint_passes);
    for (int member = 0; member < 4; ++member) company.ExpectAsAlone(member);
  }
}

TEST_P(DeviceSuite, ABadIndexFailsOnlyItsOwnMemberOfACohort) {
  for (const char* text :
       {"y = (x + v[ids[:, 0]]) @ w.T", "y = f32(x @ w.T) + v[:, 0][ids + arange(211)]"}) {
    SCOPED_TRACE(text);
    Company company(device(), text, !GetParam().keeps_bits_in_company);
    for (const double id : {0, 999, -3}) company.Add(2, id);
    company.Finish();
    EXPECT_EQ(company.members[1]->status().code(), absl::StatusCode::kOutOfRange);
    for (const int member : {0, 2}) company.ExpectAsAlone(member);
  }
}

TEST_P(DeviceSuite, MembersJoinAndLeaveACohortAtAnyTile) {
  bool reached_end = false;
  for (int tiles = 0; !reached_end; tiles += 1 + tiles / 8) {
    SCOPED_TRACE(tiles);
    Company company(device(), kTwoLayers, !GetParam().keeps_bits_in_company);
    for (const int rows : {2, 1, 3}) company.Add(rows);
    for (int done = 0; done < tiles && !reached_end; ++done) {
      reached_end = company.cohort.RunTile(0) == TileResult::kFinished;
    }
    const bool had_ended = company.members[1]->activity() == Execution::Activity::kFinished;
    company.members[1]->Cancel(absl::CancelledError(""));
    company.Add(1);
    company.Finish();
    EXPECT_EQ(company.left, 4);
    EXPECT_EQ(absl::IsCancelled(company.members[1]->status()), !had_ended);
    for (const int member : {0, 2, 3}) company.ExpectAsAlone(member);
  }
}

}  // namespace halfpipe
