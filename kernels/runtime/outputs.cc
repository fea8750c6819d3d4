#include "kernels/runtime/outputs.h"

#include <algorithm>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"

namespace halfpipe {

Outputs::Outputs(const Job& job) : job_(job), plan_(*job.plan), kept_(plan_.outputs.size()) {
  for (int index = 0; index < std::ssize(plan_.outputs); ++index) {
    const Buffer& buffer = plan_.buffers[plan_.outputs[index].buffer];
    if (job_.deliveries[index] == Delivery::kStream && buffer.last_write_stage >= 0) {
      streamed_[buffer.last_write_stage][plan_.outputs[index].buffer].push_back(index);
    }
  }
}

absl::Status Outputs::Fetch(Runner& runner, const Band& band, bool in_order, int worker,
                            std::vector<Piece>& pieces) const {
  const auto found = streamed_.find(band.stage);
  if (found == streamed_.end()) return absl::OkStatus();
  for (const auto& [id, outputs] : found->second) {
    const Buffer& buffer = plan_.buffers[id];
    if (buffer.written_in_order != in_order) continue;
    const int64_t row_elements = buffer.elements / plan_.stages[band.stage].rows;
    const int64_t first = band.begin * row_elements;
    const int64_t count = in_order ? band.end * row_elements - first : buffer.elements;
    HP_ASSIGN_OR_RETURN(const Tensor elements, runner.Fetch(band, id, first, count, worker));
    for (const int output : outputs) pieces.push_back({output, first, elements});
  }
  return absl::OkStatus();
}

absl::Status Outputs::Collect(Runner* runner, std::vector<Piece>& pieces) {
  for (int index = 0; index < std::ssize(plan_.outputs); ++index) {
    const Plan::Output& output = plan_.outputs[index];
    const Buffer& buffer = plan_.buffers[output.buffer];
    if (job_.deliveries[index] == Delivery::kKeep) {
      HP_ASSIGN_OR_RETURN(kept_[index], Keep(runner, output));
      if (buffer.role == Buffer::Role::kBinding && job_.arguments[buffer.index].downloaded) {
        restores_.push_back(kept_[index]);
      }
    } else if (buffer.role != Buffer::Role::kComputed && buffer.elements > 0) {
      HP_RETURN_IF_ERROR(StreamInput(index, pieces));
    }
  }
  std::ranges::reverse(copies_);  // they are taken from the back
  return absl::OkStatus();
}

absl::Status Outputs::StreamInput(int output, std::vector<Piece>& pieces) {
  const Buffer& buffer = plan_.buffers[plan_.outputs[output].buffer];
  if (buffer.role == Buffer::Role::kLiteral) {
    pieces.push_back({output, 0, plan_.literals[buffer.index].Slice(0, {buffer.elements})});
    return absl::OkStatus();
  }
  HP_ASSIGN_OR_RETURN(HostBytes bytes, job_.arguments[buffer.index].handle.storage()->OnHost());
  if (bytes.is_row_major()) {
    pieces.push_back({output, 0, Tensor({buffer.dtype, {buffer.elements}}, std::move(bytes.data))});
  } else {
    copies_.push_back({output, std::move(bytes)});
  }
  return absl::OkStatus();
}

absl::Status Outputs::ConvertSome(std::vector<Piece>& pieces) {
  // Small, because nothing reserves this memory: a weight's layout must cause no refusal.
  constexpr int64_t kPieceBytes = 256 << 10;
  if (!restores_.empty()) {
    const TensorHandle& handle = restores_.back();
    if (handle.storage()->Rearrange({}, handle.type().bytes(), kPieceBytes) == 0)
      restores_.pop_back();
    return absl::OkStatus();
  }
  Copy& copy = copies_.back();
  const Buffer& buffer = plan_.buffers[plan_.outputs[copy.output].buffer];
  const int64_t size = SizeOf(buffer.dtype);
  const int64_t count = std::min(kPieceBytes / size, buffer.elements - copy.next);
  HP_ASSIGN_OR_RETURN(Tensor elements, Tensor::Allocate({buffer.dtype, {count}}));
  copy.bytes.Read(copy.next * size, count * size, elements.mutable_data());
  pieces.push_back({copy.output, copy.next, std::move(elements)});
  copy.next += count;
  if (copy.next == buffer.elements) copies_.pop_back();
  return absl::OkStatus();
}

absl::StatusOr<TensorHandle> Outputs::Keep(Runner* runner, const Plan::Output& output) const {
  const Buffer& buffer = plan_.buffers[output.buffer];
  if (buffer.elements == 0) {
    HP_ASSIGN_OR_RETURN(const Tensor empty, Tensor::Allocate(output.buffer_type()));
    return TensorHandle(empty);
  }
  switch (buffer.role) {
    case Buffer::Role::kComputed:
      return runner->Keep(output);
    case Buffer::Role::kBinding:
      return job_.arguments[buffer.index].handle.Prefix(output.buffer_type());
    case Buffer::Role::kLiteral:
      return TensorHandle(plan_.literals[buffer.index].Slice(0, output.buffer_type().shape));
  }
  HP_UNREACHABLE();
}

}  // namespace halfpipe
