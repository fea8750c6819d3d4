// The launches, waits and allocations of a repeated call of the example models, on sm_90.
#include <fstream>
#include <memory>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "kernels/compiler/planner/plan_cache.h"
#include "kernels/compiler/testing/fake_residents.h"
#include "kernels/cuda/driver/gpu.h"
#include "kernels/cuda/testing/fake_gpus.h"
#include "kernels/cuda/testing/programs.h"
#include "kernels/runtime/execution.h"

namespace halfpipe::cuda {
namespace {

using enum DType;

std::string Example(absl::string_view name) {
  std::ostringstream text;
  text << std::ifstream(absl::StrCat(HP_SOURCE_DIR, "/examples/", name)).rdbuf();
  return text.str();
}

// No kernel runs, so tensors need no values.
TensorHandle Blank(const TensorType& type) { return TensorHandle(Tensor::Allocate(type).value()); }

class ModelCountsTest : public ::testing::Test {
 protected:
  static constexpr int kLayers = 4;  // of the Llama

  ModelCountsTest() {
    fake::SetFaults(faults_);
    gpu_ = fake::OpenGpu(0);
  }
  ~ModelCountsTest() override {
    weights_.clear();
    gpu_.reset();
    fake::SetFaults({});
  }

  void AddWeight(const std::string& name, const Shape& shape) {
    types_.types[name] = {kF16, shape};
    weights_[name] = Blank({kF16, shape});
  }

  // With a bias, for a linear layer or a norm.
  void AddLayer(const std::string& name, const Shape& shape) {
    AddWeight(name + ".weight", shape);
    AddWeight(name + ".bias", {shape.front()});
  }

  // Returns its program.
  std::string AddLlama() {
    AddWeight("lm.model.embed_tokens.weight", {4096, 576});
    AddWeight("lm.model.norm.weight", {576});
    for (int i = 0; i < kLayers; ++i) {
      const auto add = [&](const char* name, const Shape& shape) {
        AddWeight(absl::StrCat("lm.model.layers.", i, ".", name, ".weight"), shape);
      };
      for (const char* name : {"input_layernorm", "post_attention_layernorm"}) add(name, {576});
      for (const char* name : {"self_attn.q_proj", "self_attn.o_proj"}) add(name, {576, 576});
      for (const char* name : {"self_attn.k_proj", "self_attn.v_proj"}) add(name, {192, 576});
      for (const char* name : {"mlp.gate_proj", "mlp.up_proj"}) add(name, {1536, 576});
      add("mlp.down_proj", {576, 1536});
    }
    return "rope_base = 10000; eps = 1e-6\n" + Example("llama.hp");
  }

  // All of `inputs` are resident. The outputs in `stored` are kept, and the others streamed.
  Job JobOn(const std::string& text, const Residents& inputs, const std::set<std::string>& stored) {
    InputTypes input_types;
    Storing storing = {.outputs = stored};
    for (const auto& [name, input] : inputs) {
      input_types[name] = input.type();
      storing.resident_inputs.insert(name);
    }
    Job job = {.plan = plans_.GetOrCompile(text, input_types, types_, nullptr, storing).value()};
    for (const Binding& binding : job.plan->bindings) {
      const Residents& from = inputs.contains(binding.name) ? inputs : weights_;
      job.arguments.push_back({.handle = from.at(binding.name), .resident = true});
    }
    for (const Plan::Output& output : job.plan->outputs) {
      job.deliveries.push_back(stored.contains(output.name) ? Delivery::kKeep : Delivery::kStream);
    }
    return job;
  }

  fake::Counts CountsOf(const Job& job) {
    fake::SetFaults(faults_);
    Execution execution(*gpu_, job, {});
    while (execution.RunTile(0) != TileResult::kFinished) continue;
    EXPECT_EQ(execution.status(), absl::OkStatus());
    return fake::GetCounts();
  }

  const fake::Faults faults_ = {.memory_bytes = int64_t{80} << 30, .skips_kernels = true};
  std::unique_ptr<Device> gpu_;
  PlanCache plans_{1 << 28};
  FakeResidents types_;
  Residents weights_;
};

TEST_F(ModelCountsTest, MiniLmIsOneFlight) {
  AddWeight("minilm.embeddings.word_embeddings.weight", {1000, 384});
  AddWeight("minilm.embeddings.position_embeddings.weight", {512, 384});
  AddWeight("minilm.embeddings.token_type_embeddings.weight", {2, 384});
  AddLayer("minilm.embeddings.LayerNorm", {384});
  for (int i = 0; i < 6; ++i) {
    const std::string layer = absl::StrCat("minilm.encoder.layer.", i, ".");
    for (const char* name : {"self.query", "self.key", "self.value", "output.dense"}) {
      AddLayer(layer + "attention." + name, {384, 384});
    }
    AddLayer(layer + "attention.output.LayerNorm", {384});
    AddLayer(layer + "intermediate.dense", {1536, 384});
    AddLayer(layer + "output.dense", {384, 1536});
    AddLayer(layer + "output.LayerNorm", {384});
  }
  const Job job =
      JobOn(Example("minilm.hp"),
            {{"ids", Blank({kI64, {32, 128}})}, {"mask", Blank({kI64, {32, 128}})}}, {"embedding"});
  CountsOf(job);
  CountsOf(job);
  const fake::Counts counts = CountsOf(job);
  EXPECT_LE(counts.launches + counts.products, 60);
  EXPECT_EQ(counts.waits, 1);
  EXPECT_LE(counts.allocations, 2);
}

TEST_F(ModelCountsTest, ATokenOfALlamaReusesTheGraphsAndTheBlockOfTheLast) {
  const std::string text = AddLlama();
  const TensorHandle ids = Blank({kI64, {1}});
  const TensorHandle cache = Blank({kF16, {200, kLayers, 2, 3, 64}});
  const auto token = [&](int64_t position) {
    const TensorHandle past = cache.Prefix({kF16, {position, kLayers, 2, 3, 64}});
    return CountsOf(JobOn(text, {{"ids", ids}, {"past", past}}, {"present"}));
  };
  for (int64_t position = 100; position < 104; ++position) token(position);
  for (int64_t position = 104; position < 110; ++position) {
    const fake::Counts counts = token(position);
    // One is for the cache's new row.
    EXPECT_EQ(counts.waits, 2);
    EXPECT_EQ(counts.allocations, 1);
    EXPECT_EQ(counts.graphs_made, 0);
    EXPECT_GT(counts.launches_in_graphs, 0);
  }
}

TEST_F(ModelCountsTest, EightConversationsReadEachWeightOnceAndWaitOnce) {
  constexpr int kConversations = 8;
  const std::string text = AddLlama();
  const TensorHandle ids = Blank({kI64, {1}});
  std::vector<TensorHandle> caches;
  caches.reserve(kConversations);
  for (int i = 0; i < kConversations; ++i)
    caches.push_back(Blank({kF16, {200, kLayers, 2, 3, 64}}));
  const auto tokens = [&](int64_t step) {
    std::vector<Job> jobs;
    for (int i = 0; i < kConversations; ++i) {
      // They come in another order each time.
      const int64_t which = (i + 3 * step) % kConversations;
      const TensorHandle past =
          caches[which].Prefix({kF16, {70 + 7 * which + step, kLayers, 2, 3, 64}});
      jobs.push_back(JobOn(text, {{"ids", ids}, {"past", past}}, {"present"}));
    }
    fake::SetFaults(faults_);
    for (const Outputs& outputs : RunAsCohort(*gpu_, jobs))
      EXPECT_EQ(outputs.status(), absl::OkStatus());
    return fake::GetCounts();
  };
  for (int64_t step = 0; step < 4; ++step) tokens(step);
  for (int64_t step = 4; step < 7; ++step) {
    const fake::Counts counts = tokens(step);
    for (const auto& [name, weight] : weights_) {
      if (weight.type().shape.size() == 1) continue;
      const auto copy = std::static_pointer_cast<GpuCopy>(weight.storage()->CopyOn(gpu_.get()));
      // Each conversation also gathers its token's embedding.
      const int gathers = name == "lm.model.embed_tokens.weight" ? kConversations : 0;
      EXPECT_EQ(counts.users.at(copy->address()), 1 + gathers) << name;
    }
    // The others are for the caches' new rows.
    EXPECT_EQ(counts.waits, 1 + kConversations);
    EXPECT_EQ(counts.allocations, kConversations);
    EXPECT_EQ(counts.graphs_made, 0);
    EXPECT_LE(counts.launches, 125 * kLayers);
    EXPECT_EQ(counts.launches_in_graphs, counts.launches);
    EXPECT_LT(counts.nodes_patched, counts.launches / 3);
  }
}

}  // namespace
}  // namespace halfpipe::cuda
