#include "kernels/compiler/plan/describe.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/base/utf8.h"

namespace halfpipe {
namespace {

// Joins the distinct items in order, and cuts a long list short with "...".
std::string Listed(const std::vector<std::string>& items) {
  constexpr size_t kMaxItems = 16;
  std::vector<absl::string_view> shown;
  for (const std::string& item : items) {
    if (std::ranges::find(shown, item) != shown.end()) continue;
    if (shown.size() == kMaxItems) return absl::StrCat(absl::StrJoin(shown, ", "), ", ...");
    shown.emplace_back(item);
  }
  return absl::StrJoin(shown, ", ");
}

class Describer {
 public:
  explicit Describer(const Plan& plan) : plan_(plan) {
    for (const Plan::Output& output : plan.outputs) {
      if (output.patch >= 0) {
        Name(plan.outputs[output.patch].buffer, absl::StrCat("the changed ids of ", output.name));
        Name(plan.outputs[output.patch + 1].buffer, absl::StrCat("the new rows of ", output.name));
      } else {
        Name(output.buffer, output.name);
      }
    }
  }

  std::string Describe(const Step& step, bool in_bands) {
    std::string line =
        step.Visit([&](const auto& kind) { return kind.Headline(step, plan_.buffers); });
    const std::vector<std::string> fused(step.fused.begin(), step.fused.end());
    if (!fused.empty()) absl::StrAppend(&line, ": ", Listed(fused));

    std::vector<std::string> reads;
    std::vector<std::string> writes;
    if (const ProductStep* product = step.product()) {
      for (const ProductStep::Factor* factor : {&product->left, &product->right}) {
        for (const ProductStep::Part& part : *factor) {
          reads.push_back(NameOf(step.accesses[part.access].buffer));
        }
      }
    }
    for (const Access& access : step.accesses) {
      const BufferId id = access.buffer;
      if (id == kNoBuffer) continue;
      if (access.is_written) {
        const Buffer& buffer = plan_.buffers[id];
        writes.push_back(absl::StrCat(NameOf(id), " as ", DTypeName(buffer.dtype),
                                      buffer.cell >= 0 && in_bands ? " (a band at a time)" : ""));
      } else {
        reads.push_back(NameOf(id));
      }
    }
    if (!reads.empty()) absl::StrAppend(&line, "; reads ", Listed(reads));
    return absl::StrCat(line, "; writes ", Listed(writes));
  }

 private:
  void Name(BufferId id, const std::string& name) {
    if (plan_.buffers[id].role == Buffer::Role::kComputed) names_.try_emplace(id, name);
  }

  std::string NameOf(BufferId id) {
    const Buffer& buffer = plan_.buffers[id];
    if (buffer.role == Buffer::Role::kBinding) return plan_.bindings[buffer.index].name;
    if (buffer.role == Buffer::Role::kLiteral) return "a literal";
    const auto [found, added] = names_.try_emplace(id);
    if (added) found->second = absl::StrCat("%", ++temporaries_);
    return found->second;
  }

  const Plan& plan_;
  std::map<BufferId, std::string> names_;
  int temporaries_ = 0;
};

}  // namespace

std::vector<std::string> DescribeKernels(const Plan& plan, std::span<const std::string> algorithms,
                                         size_t max_bytes) {
  Describer describer(plan);
  std::vector<std::string> lines;
  for (const Stage& stage : plan.stages) {
    for (const Step& step : stage.steps) {
      std::string line = describer.Describe(step, stage.rows > 1);
      if (!algorithms.empty() && !algorithms[lines.size()].empty())
        absl::StrAppend(&line, "; ", algorithms[lines.size()]);
      lines.push_back(Shortened(line, max_bytes));
    }
  }
  return lines;
}

std::string Shortened(absl::string_view line, size_t max_bytes) {
  constexpr absl::string_view kMark = "...";
  if (line.size() <= max_bytes) return std::string(line);
  if (max_bytes < kMark.size()) return "";
  return absl::StrCat(ClipUtf8(line, max_bytes - kMark.size()), kMark);
}

}  // namespace halfpipe
