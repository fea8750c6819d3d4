#include "kernels/cuda/runner/flight.h"

#include "kernels/base/status_macros.h"
#include "kernels/cuda/runner/profiling.h"
#include "kernels/cuda/runner/shared_weight.h"
#include "kernels/runtime/errors.h"

namespace halfpipe::cuda {

Flight::Flight(ReadyJob& job, const Band& first)
    : job_(job),
      plan_(*job.job.plan),
      slot_(job.slots[first.slot]),
      first_(first),
      last_stage_(job.LayoutOf(first.stage).flight_end),
      stage_(first.stage) {}

Band Flight::BandOf(int stage) const {
  return stage == first_.stage ? first_ : Band{stage, first_.slot, 0, plan_.stages[stage].rows};
}

std::optional<Flight::SharedBox> Flight::SharedBoxOf(const Step& step, const Band& band) const {
  const std::optional<SharedWeight> shared = SharedWeightOf(job_.job, step);
  if (!shared) return std::nullopt;
  const int64_t share = plan_.stages[band.stage].RowsOf(step);
  std::vector<Box> boxes = BoxesOf(step, band.begin * share, band.end * share);
  if (boxes.size() != 1) return std::nullopt;
  // The bands of a stage divide a weight that is on the left.
  const WeightRead::Side side = shared->read.side;
  const size_t axis = step.shape.size() - (side == WeightRead::Side::kLeft ? 2 : 1);
  Lines lines = shared->read.weight;
  lines.offset += boxes.front().start[axis] * lines.line_stride;
  lines.count = boxes.front().shape[axis];
  return SharedBox{{shared->storage, lines}, side, std::move(boxes.front())};
}

int Flight::WeightsBefore(int stage) const {
  int count = 0;
  for (const Stage& earlier : std::span(plan_.stages).first(stage)) {
    for (const Step& step : earlier.steps) count += WeightReadOf(plan_, step) ? 1 : 0;
  }
  return count;
}

std::optional<Sharing> Flight::FirstSharing() const {
  for (int stage = first_.stage; stage <= last_stage_; ++stage) {
    int earlier = 0;
    for (const Step& step : plan_.stages[stage].steps) {
      if (const std::optional<SharedBox> shared = SharedBoxOf(step, BandOf(stage))) {
        return Sharing{shared->weight, WeightsBefore(stage) + earlier};
      }
      earlier += WeightReadOf(plan_, step) ? 1 : 0;
    }
  }
  return std::nullopt;
}

absl::Status Flight::Enqueue(Stream& stream) {
  HP_RETURN_IF_ERROR(Begin(stream));
  while (stage_ <= last_stage_) {
    const Steps steps = plan_.stages[stage_].steps;
    size_t first = 0;
    for (const auto& kernel : job_.lowered.stages[stage_].queue) {
      const size_t count = kernel->step_count();
      const auto enqueue = [&] { return EnqueueKernel(*kernel, steps.subspan(first, count)); };
      HP_RETURN_IF_ERROR(job_.job.profile == nullptr ? enqueue()
                                                     : EnqueueProfiled(job_, stream, BandOf(stage_),
                                                                       first, count, enqueue));
      first += count;
    }
    HP_RETURN_IF_ERROR(EndStage());
  }
  return absl::OkStatus();
}

absl::Status Flight::IndexStatus() const {
  const kernel::Fault& fault = slot_.fault;
  return fault.found != 0 ? IndexOutOfRange(fault.index, fault.limit) : absl::OkStatus();
}

absl::Status Flight::Begin(Stream& stream) {
  LaunchContext& launch = launch_.emplace(LaunchContext{job_.gpu, stream});
  if (!job_.HasSeveralBands(stage_)) HP_RETURN_IF_ERROR(job_.memory.EnterStage(stage_, stream));
  // Copies come before and after the launches, since one in between would split their graph.
  bool gathers = false;
  for (int stage = first_.stage; stage <= last_stage_; ++stage) {
    HP_RETURN_IF_ERROR(EnqueueUploads(BandOf(stage)));
    gathers |= job_.lowered.stages[stage].gathers;
  }
  if (!gathers) return absl::OkStatus();
  launch.fault = job_.memory.FaultOf(first_.slot);
  return stream.Clear(launch.fault, sizeof(kernel::Fault));
}

absl::StatusOr<std::optional<Sharing>> Flight::Advance() {
  if (!product_) weight_ = WeightsBefore(stage_);
  while (stage_ <= last_stage_) {
    const Steps steps = plan_.stages[stage_].steps;
    while (step_ < steps.size()) {
      const StepKernel& kernel = *job_.lowered.stages[stage_].kernels[step_];
      const Steps one = steps.subspan(step_++, 1);
      const Step& step = one.front();
      if (const std::optional<SharedBox> shared = SharedBoxOf(step, BandOf(stage_))) {
        product_.emplace(WeightProduct{*launch_,
                                       {plan_.buffers, step, job_.gpu.fast_paths()},
                                       *step.product(),
                                       kernel,
                                       shared->side,
                                       shared->box.shape,
                                       ViewsOf(one, shared->box)});
        return Sharing{shared->weight, weight_++};
      }
      weight_ += WeightReadOf(plan_, step) ? 1 : 0;
      HP_RETURN_IF_ERROR(EnqueueKernel(kernel, one));
    }
    step_ = 0;
    HP_RETURN_IF_ERROR(EndStage());
  }
  return std::nullopt;
}

absl::Status Flight::EnqueueUploads(const Band& band) {
  Stream& stream = launch_->stream;
  for (const BufferId id : plan_.stages[band.stage].inputs) {
    if (job_.memory.layout().places[id].kind == Place::Kind::kNone) continue;
    const int64_t needed =
        plan_.ElementsRead(id, band.stage, band.begin, band.end) * SizeOf(plan_.buffers[id].dtype);
    HP_RETURN_IF_ERROR(job_.memory.Allocate(id, stream));
    ReadyJob::Upload& upload = job_.uploads.at(id);
    const MutexLock lock(upload.mutex);
    const int64_t done = upload.done_bytes;
    if (needed <= done) continue;
    HP_RETURN_IF_ERROR(stream.Upload(job_.memory.OriginOf(id, band) + done,
                                     upload.host.data() + done, needed - done));
    // Bands on other streams trust `done_bytes`, so the copy must finish before that advances.
    if (job_.LayoutOf(band.stage).banding.slots > 1) HP_RETURN_IF_ERROR(stream.Wait());
    upload.done_bytes = needed;
  }
  return absl::OkStatus();
}

absl::Status Flight::EnqueueKernel(const StepKernel& kernel, Steps steps) {
  const Step& step = steps.front();
  if (!job_.HasSeveralBands(stage_))
    return kernel.Enqueue(*launch_, step.shape, ViewsOf(steps, {}));
  const int64_t share = plan_.stages[stage_].RowsOf(step);
  for (const Box& box : BoxesOf(step, first_.begin * share, first_.end * share)) {
    HP_RETURN_IF_ERROR(kernel.Enqueue(*launch_, box.shape, ViewsOf(steps, box)));
  }
  return absl::OkStatus();
}

absl::Status Flight::EndStage() {
  Stream& stream = launch_->stream;
  const Band band = BandOf(stage_);
  const int64_t rows = plan_.stages[stage_].rows;
  const bool by_bands = job_.HasSeveralBands(stage_);
  // These cannot wait, as the next stage may reuse the slot.
  for (const BufferId id : job_.LayoutOf(stage_).streamed) {
    const Buffer& buffer = plan_.buffers[id];
    if (by_bands && !buffer.written_in_order) continue;
    const int64_t first = buffer.elements / rows * band.begin;
    const int64_t end = by_bands ? buffer.elements / rows * band.end : buffer.elements;
    Tensor& target = slot_.downloads[id];
    HP_ASSIGN_OR_RETURN(target, Tensor::Allocate({buffer.dtype, {end - first}}));
    HP_RETURN_IF_ERROR(stream.StartDownload(
        target.mutable_data(), job_.memory.OriginOf(id, band) + first * SizeOf(buffer.dtype),
        target.bytes()));
  }
  if (++stage_ <= last_stage_) return job_.memory.EnterStage(stage_, stream);
  if (launch_->fault == 0) return absl::OkStatus();
  return stream.StartDownload(&slot_.fault, launch_->fault, sizeof(kernel::Fault));
}

std::span<const View> Flight::ViewsOf(Steps steps, const Box& box) {
  const Band band = BandOf(stage_);
  std::vector<View>& views = slot_.views;
  views.clear();
  for (const Step& step : steps) {
    for (const Access& access : step.accesses) {
      const bool is_iota = access.buffer == kNoBuffer;
      const int64_t bytes = is_iota ? 1 : SizeOf(plan_.buffers[access.buffer].dtype);
      const Word origin = is_iota ? 0 : job_.memory.OriginOf(access.buffer, band);
      views.push_back({origin + box.OffsetIn(access.layout) * bytes, bytes, access.layout.strides,
                       access.gathered});
    }
  }
  return views;
}

}  // namespace halfpipe::cuda
