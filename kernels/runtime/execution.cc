#include "kernels/runtime/execution.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/plan/box.h"
#include "kernels/runtime/outbox.h"

namespace halfpipe {

class Execution::State {
 public:
  State(Device& device, Job job, Events events)
      : device_(device),
        job_(std::move(job)),
        plan_(*job_.plan),
        events_(std::move(events)),
        last_slot_(device.description().parallelism, 0),
        results_(plan_.outputs.size()) {
    for (int index = 0; index < std::ssize(job_.arguments); ++index) {
      if (job_.arguments[index].arriving && plan_.buffers[index].elements > 0)
        arrivals_[index] = {};
    }
    for (int index = 0; index < std::ssize(plan_.outputs); ++index) {
      const Buffer& buffer = plan_.buffers[plan_.outputs[index].buffer];
      if (job_.deliveries[index] == Delivery::kStream && buffer.last_write_stage >= 0) {
        streamed_[buffer.last_write_stage][plan_.outputs[index].buffer].push_back(index);
      }
    }
  }

  TileResult RunTile(int worker) {
    Lock lock(mutex_);
    if (finished_) return TileResult::kFinished;
    if (!DoWork(lock, worker)) {
      starved_ = true;
      return running_ > 0 ? TileResult::kWaitingForTiles : TileResult::kWaitingForCaller;
    }
    const TileResult turn = finished_ ? TileResult::kFinished : TileResult::kRan;
    Announce(lock);
    return turn;
  }

  bool worth_a_turn() const { return worth_a_turn_.load(std::memory_order_relaxed); }

  void InputArrived(int argument, int64_t elements) {
    Lock lock(mutex_);
    const auto found = arrivals_.find(argument);
    if (found == arrivals_.end()) return;
    found->second.arrived = std::max(found->second.arrived, elements);
    if (elements >= plan_.buffers[argument].elements) arrivals_.erase(found);
    Announce(lock);
  }

  std::optional<Piece> TakePiece() {
    Lock lock(mutex_);
    std::optional<Piece> piece = outbox_.Take();
    reader_waits_ = !piece;
    Announce(lock);
    return piece;
  }

  void Cancel(const absl::Status& reason) {
    Lock lock(mutex_);
    if (finished_) return;
    status_.Update(reason);
    Announce(lock);
  }

  absl::Status status() {
    const Lock lock(mutex_);
    return status_;
  }

  TensorHandle result(int output) const { return results_[output]; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Slot {
    bool in_use = false;
    Band band;
    Outbox::ParcelId parcel = 0;
    int pass = 0;
    // Of this pass. All are zero while the band begins or ends.
    int64_t tiles = 0;
    int64_t started = 0;
    int64_t ended = 0;

    bool has_tile() const { return started < tiles; }
  };
  // Elements of an argument that is not yet whole.
  struct Arrival {
    int64_t arrived = 0;
    int64_t needed = 0;  // by the next band
  };

  // Does `work` outside the lock. Returns whether the job is still well.
  template <typename Work>
  bool Unlocked(Lock& lock, Work work) {
    ++running_;
    Announce(lock);
    const absl::Status status = work();
    lock.lock();
    --running_;
    status_.Update(status);
    return status_.ok();
  }

  // Releases the lock, and tells those who wait about what has changed.
  void Announce(Lock& lock) {
    const bool has_work = finished_ || HasWork();
    worth_a_turn_.store(has_work, std::memory_order_relaxed);
    const bool runnable = has_work && std::exchange(starved_, false);
    const bool piece_ready = outbox_.has_piece() && std::exchange(reader_waits_, false);
    lock.unlock();
    if (runnable && events_.runnable) events_.runnable();
    if (piece_ready && events_.piece_ready) events_.piece_ready();
  }

  bool HasWork() const {
    if (!status_.ok()) return running_ == 0;
    return CanAdvance() || CanStartBand() || std::ranges::any_of(slots_, &Slot::has_tile);
  }

  // A worker stays with its band, whose rows are in its cache, and helps with the oldest one only
  // when it cannot start another.
  bool DoWork(Lock& lock, int worker) {
    if (!HasWork()) return false;
    if (!status_.ok()) {
      Close(lock);
    } else if (CanAdvance()) {
      Advance(lock, worker);
    } else if (const size_t own = last_slot_[worker];
               own < slots_.size() && slots_[own].has_tile()) {
      RunTileOf(lock, slots_[own], worker);
    } else if (CanStartBand()) {
      StartBand(lock, worker);
    } else {
      const auto age = [](const Slot& slot) {
        return std::pair(!slot.has_tile(), slot.band.begin);
      };
      RunTileOf(lock, *std::ranges::min_element(slots_, {}, age), worker);
    }
    return true;
  }

  bool in_last_stage() const { return stage_ + 1 == std::ssize(plan_.stages); }

  bool CanAdvance() const {
    return running_ == 0 && bands_in_flight_ == 0 && next_row_ == stage_rows_ &&
           (!in_last_stage() || arrivals_.empty());
  }

  // Ends the stage, if there is one, and begins the next or ends the job.
  void Advance(Lock& lock, int worker) {
    const bool ends_job = in_last_stage();
    std::vector<Piece> pieces;
    Banding banding;
    bool ready = true;
    const bool well = Unlocked(lock, [&]() -> absl::Status {
      if (stage_ >= 0) {
        HP_RETURN_IF_ERROR(Fetch({stage_, 0, 0, stage_rows_}, /*in_order=*/false, worker, pieces));
      }
      if (ends_job) return CollectResults(pieces);
      if (runner_ == nullptr) {
        HP_ASSIGN_OR_RETURN(runner_, device_.Prepare(job_));
      }
      const absl::StatusOr<Banding> begun = runner_->BeginStage(stage_ + 1);
      if (begun.ok()) banding = *begun;
      // ABORTED from the first stage means "not ready": the next turn asks again.
      ready = stage_ >= 0 || !absl::IsAborted(begun.status());
      return ready ? begun.status() : absl::OkStatus();
    });
    if (well && !ready) return;
    if (well && !pieces.empty()) outbox_.Fill(outbox_.Open(), std::move(pieces));
    if (!well || ends_job) return Close(lock);
    ++stage_;
    banding_ = banding;
    slots_.assign(banding.slots, {});
    stage_rows_ = plan_.stages[stage_].rows;
    stage_streams_ = streamed_.contains(stage_);
    SetNextRow(0);
  }

  void Close(Lock& lock) {
    Unlocked(lock, [&] {
      runner_.reset();
      return absl::OkStatus();
    });
    finished_ = true;
  }

  int64_t NextBandEnd() const { return std::min(next_row_ + banding_.rows, stage_rows_); }

  void SetNextRow(int64_t row) {
    next_row_ = row;
    if (arrivals_.empty() || row == stage_rows_) return;
    for (auto& [argument, arrival] : arrivals_) arrival.needed = 0;
    for (const Step& step : plan_.stages[stage_].steps) {
      const int64_t share = step.row_count() / stage_rows_;
      for (const Access& access : step.accesses) {
        const auto found = arrivals_.find(access.buffer);
        if (found == arrivals_.end()) continue;
        const Extent extent = ExtentOf(step, access, row * share, NextBandEnd() * share);
        found->second.needed = std::max(found->second.needed, extent.highest + 1);
      }
    }
  }

  bool CanStartBand() const {
    const auto suffices = [](const auto& entry) {
      return entry.second.arrived >= entry.second.needed;
    };
    return next_row_ < stage_rows_ && bands_in_flight_ < banding_.slots &&
           (!stage_streams_ || outbox_.open_parcels() < banding_.unsent_bands()) &&
           std::ranges::all_of(arrivals_, suffices);
  }

  void StartBand(Lock& lock, int worker) {
    int index = last_slot_[worker];
    if (index >= banding_.slots || slots_[index].in_use) {
      index = static_cast<int>(std::ranges::find(slots_, false, &Slot::in_use) - slots_.begin());
    }
    last_slot_[worker] = index;
    Slot& slot = slots_[index];
    slot = {.in_use = true,
            .band = {stage_, index, next_row_, NextBandEnd()},
            .parcel = stage_streams_ ? outbox_.Open() : 0};
    ++bands_in_flight_;
    SetNextRow(slot.band.end);
    if (!Unlocked(lock, [&] { return runner_->BeginBand(slot.band); })) return;
    slot.tiles = runner_->TileCount(slot.band, 0);
    RunTileOf(lock, slot, worker);
  }

  void RunTileOf(Lock& lock, Slot& slot, int worker) {
    const int64_t tile = slot.started++;
    if (!Unlocked(lock, [&] { return runner_->RunTile(slot.band, slot.pass, tile, worker); }))
      return;
    if (++slot.ended < slot.tiles) return;
    slot.tiles = slot.started = slot.ended = 0;
    if (++slot.pass < banding_.passes) {
      slot.tiles = runner_->TileCount(slot.band, slot.pass);
      return;
    }
    if (stage_streams_) {
      std::vector<Piece> pieces;
      if (!Unlocked(lock, [&] { return Fetch(slot.band, /*in_order=*/true, worker, pieces); }))
        return;
      outbox_.Fill(slot.parcel, std::move(pieces));
    }
    slot.in_use = false;
    --bands_in_flight_;
  }

  // Outputs that are written in order leave band by band, and the others when their stage ends.
  absl::Status Fetch(const Band& band, bool in_order, int worker,
                     std::vector<Piece>& pieces) const {
    const auto found = streamed_.find(band.stage);
    if (found == streamed_.end()) return absl::OkStatus();
    for (const auto& [id, outputs] : found->second) {
      const Buffer& buffer = plan_.buffers[id];
      if (buffer.written_in_order != in_order) continue;
      const int64_t row_elements = buffer.elements / stage_rows_;
      const int64_t first = band.begin * row_elements;
      const int64_t count = in_order ? band.end * row_elements - first : buffer.elements;
      HP_ASSIGN_OR_RETURN(const Tensor elements, runner_->Fetch(band, id, first, count, worker));
      for (const int output : outputs) pieces.push_back({output, first, elements});
    }
    return absl::OkStatus();
  }

  absl::Status CollectResults(std::vector<Piece>& pieces) {
    for (int index = 0; index < std::ssize(plan_.outputs); ++index) {
      const Plan::Output& output = plan_.outputs[index];
      const Buffer& buffer = plan_.buffers[output.buffer];
      if (job_.deliveries[index] == Delivery::kKeep) {
        HP_ASSIGN_OR_RETURN(results_[index], Keep(output));
      } else if (buffer.role != Buffer::Role::kComputed && buffer.elements > 0) {
        HP_ASSIGN_OR_RETURN(const Tensor given, Given(buffer));
        pieces.push_back({index, 0, given.Slice(0, {buffer.elements})});
      }
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Tensor> Given(const Buffer& buffer) const {
    if (buffer.role == Buffer::Role::kLiteral) return plan_.literals[buffer.index];
    return job_.arguments[buffer.index].handle.Host();
  }

  absl::StatusOr<TensorHandle> Keep(const Plan::Output& output) const {
    const Buffer& buffer = plan_.buffers[output.buffer];
    if (buffer.elements == 0) {
      HP_ASSIGN_OR_RETURN(Tensor empty, Tensor::Allocate(output.type));
      return TensorHandle(std::move(empty));
    }
    if (buffer.role == Buffer::Role::kComputed) return runner_->Keep(output);
    if (buffer.role == Buffer::Role::kBinding) {
      const TensorHandle& argument = job_.arguments[buffer.index].handle;
      if (argument.type() == output.type) return argument;
    }
    HP_ASSIGN_OR_RETURN(const Tensor given, Given(buffer));
    return TensorHandle(given.Slice(0, output.type.shape));
  }

  Device& device_;
  const Job job_;
  const Plan& plan_;
  const Events events_;
  // By the stage that completes them: computed buffers, and the outputs that stream each.
  std::map<int, std::map<BufferId, std::vector<int>>> streamed_;
  std::unique_ptr<Runner> runner_;
  std::atomic<bool> worth_a_turn_ = true;

  std::mutex mutex_;
  absl::Status status_;
  bool finished_ = false;
  int running_ = 0;  // calls into the device
  bool starved_ = false;
  bool reader_waits_ = true;
  std::map<int, Arrival> arrivals_;
  Outbox outbox_;

  int stage_ = -1;
  int64_t stage_rows_ = 0;
  bool stage_streams_ = false;
  Banding banding_;
  int64_t next_row_ = 0;
  int bands_in_flight_ = 0;
  std::vector<Slot> slots_;
  std::vector<int> last_slot_;  // by worker
  std::vector<TensorHandle> results_;
};

Execution::Execution(Device& device, Job job, Events events)
    : state_(std::make_unique<State>(device, std::move(job), std::move(events))) {}
Execution::~Execution() = default;

TileResult Execution::RunTile(int worker) { return state_->RunTile(worker); }
bool Execution::worth_a_turn() const { return state_->worth_a_turn(); }
void Execution::InputArrived(int argument, int64_t elements) {
  state_->InputArrived(argument, elements);
}
std::optional<Piece> Execution::TakePiece() { return state_->TakePiece(); }
void Execution::Cancel(const absl::Status& reason) { state_->Cancel(reason); }
absl::Status Execution::status() const { return state_->status(); }
TensorHandle Execution::result(int output) const { return state_->result(output); }

}  // namespace halfpipe
