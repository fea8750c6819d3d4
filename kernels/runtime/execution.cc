#include "kernels/runtime/execution.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <utility>
#include <vector>

#include "kernels/base/check.h"
#include "kernels/base/mutex.h"
#include "kernels/base/status_macros.h"
#include "kernels/runtime/outbox.h"
#include "kernels/runtime/outputs.h"
#include "kernels/tensor/memory.h"

namespace halfpipe {

class Execution::State {
 public:
  State(Device& device, Job job, Events events)
      : device_(device),
        job_(std::move(job)),
        plan_(*job_.plan),
        events_(std::move(events)),
        outputs_(job_),
        last_slot_(device.description().parallelism, 0) {
    HP_DCHECK(job_.arguments.size() == plan_.bindings.size());
    HP_DCHECK(job_.deliveries.size() == plan_.outputs.size());
    for (int index = 0; index < std::ssize(job_.arguments); ++index) {
      if (job_.arguments[index].arriving && plan_.buffers[index].elements > 0)
        arrivals_[index] = {};
    }
  }

  TileResult RunTile(int worker) {
    MutexLock lock(mutex_);
    if (phase_ == Phase::kFinished) return TileResult::kFinished;
    if (!HasWork()) {
      starved_ = true;
      return running_ > 0 || OldestStopped() != nullptr ? TileResult::kWaitingForTiles
                                                        : TileResult::kWaitingForCaller;
    }
    DoWork(worker);
    const TileResult result = phase_ == Phase::kFinished ? TileResult::kFinished : TileResult::kRan;
    Publish(lock);
    return result;
  }

  Activity activity() const { return activity_; }
  bool has_failed() const { return has_failed_.load(std::memory_order_relaxed); }

  void InputArrived(int argument, int64_t elements) {
    MutexLock lock(mutex_);
    const auto found = arrivals_.find(argument);
    if (found == arrivals_.end()) return;
    found->second.arrived = std::max(found->second.arrived, elements);
    if (elements >= plan_.buffers[argument].elements) arrivals_.erase(found);
    Publish(lock);
  }

  std::optional<Piece> TakePiece() {
    MutexLock lock(mutex_);
    std::optional<Piece> piece = outbox_.Take();
    reader_waits_ = !piece;
    Publish(lock);
    return piece;
  }

  void Cancel(const absl::Status& reason) {
    MutexLock lock(mutex_);
    if (phase_ == Phase::kFinished) return;
    status_.Update(reason);
    Publish(lock);
  }

  absl::Status status() {
    const MutexLock lock(mutex_);
    return status_;
  }

  TensorHandle result(int output) const { return outputs_.kept(output); }

  bool Watch() {
    const MutexLock lock(mutex_);
    starved_ |= activity() == Activity::kBusy;
    return activity() != Activity::kBusy;
  }

  void StartStopping(int jobs) {
    const MutexLock lock(mutex_);
    jobs_ = jobs;
  }

  void EndStopping() {
    MutexLock lock(mutex_);
    jobs_ = 1;
    for (Slot& slot : slots_) {
      if (slot.sharing && status_.ok()) OfferTiles(slot);
    }
    Publish(lock);
  }

  std::optional<Stop> stop() {
    const MutexLock lock(mutex_);
    if (activity() != Activity::kStopped) return std::nullopt;
    const Slot& slot = *OldestStopped();
    return Stop{{runner_.get(), slot.band, slot.pass}, *slot.sharing, banding_.passes};
  }

  void AbandonJoint(const Stop& stop) {
    MutexLock lock(mutex_);
    --running_;
    OfferTiles(slots_[stop.pass.band.slot]);
    Publish(lock);
  }

  bool BeginJoint(const Stop& stop) {
    const MutexLock lock(mutex_);
    if (!status_.ok()) return false;
    slots_[stop.pass.band.slot].sharing.reset();
    ++running_;
    activity_ = CurrentActivity();
    return true;
  }

  void EndJoint(const Stop& stop, const absl::Status& status) {
    MutexLock lock(mutex_);
    --running_;
    status_.Update(status);
    Slot& slot = slots_[stop.pass.band.slot];
    slot.pass = stop.pass.pass + stop.sharing.passes;
    // Often another shared product follows, and the band need not go to a worker in between.
    if (slot.pass < banding_.passes) slot.sharing = runner_->SharingOf(slot.band, slot.pass);
    slot.is_between_passes = !slot.sharing;
    Publish(lock);
  }

 private:
  // An error or a cancel leads from any of these straight to the last.
  enum class Phase : uint8_t {
    kPreparing,   // until the device is ready for the first stage
    kRunning,     // in stage `stage_`
    kConverting,  // see Outputs::ConvertSome()
    kFinished,
  };
  // The state of one band in flight.
  struct Slot {
    bool in_use = false;
    Band band;
    Outbox::ParcelId parcel = 0;
    int pass = 0;
    // Set while the band is stopped before `pass`.
    std::optional<Sharing> sharing;
    // A joint pass has ended, and no worker has gone on from there yet.
    bool is_between_passes = false;
    // Counts of the tiles of this pass. All three are zero unless its tiles are on offer.
    int64_t tiles = 0;
    int64_t started = 0;
    int64_t ended = 0;

    bool has_work() const { return started < tiles || is_between_passes; }
  };
  // Counts the elements of an argument that is still being received.
  struct Arrival {
    int64_t arrived = 0;
    int64_t needed = 0;  // by the next band
  };
  // The events that are due. Their callbacks run after the lock is released.
  struct News {
    bool runnable = false;
    bool piece_ready = false;
  };

  const Slot* OldestStopped() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const Slot* oldest = nullptr;
    for (const Slot& slot : slots_) {
      if (slot.sharing && (oldest == nullptr || slot.band.begin < oldest->band.begin))
        oldest = &slot;
    }
    return oldest;
  }

  Activity CurrentActivity() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (phase_ == Phase::kFinished) return Activity::kFinished;
    if (HasWork()) return Activity::kHasWork;
    if (running_ > 0) return Activity::kBusy;
    return OldestStopped() != nullptr ? Activity::kStopped : Activity::kWaitingForCaller;
  }

  // Ends a change of state.
  void Publish(MutexLock& lock) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    const News news = TakeNews();
    lock.Unlock();
    Announce(news);
  }

  News TakeNews() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const Activity activity = CurrentActivity();
    // Idle workers spin on this, so a needless store would cost each of them a cache miss.
    if (activity != this->activity()) activity_ = activity;
    if (!status_.ok()) has_failed_.store(true, std::memory_order_relaxed);
    const bool has_work = activity == Activity::kHasWork || activity == Activity::kFinished;
    return {.runnable = has_work && std::exchange(starved_, false),
            .piece_ready = outbox_.has_piece() && std::exchange(reader_waits_, false)};
  }

  void Announce(News news) const ABSL_LOCKS_EXCLUDED(mutex_) {
    if (news.runnable && events_.runnable) events_.runnable();
    if (news.piece_ready && events_.piece_ready) events_.piece_ready();
  }

  // Calls into the device with the lock released. Returns whether the job is still without error.
  template <typename Work>
  bool Unlocked(Work work) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    ++running_;
    const News news = TakeNews();
    absl::Status status;
    {
      const MutexUnlock unlock(mutex_);
      Announce(news);
      status = work();
    }
    --running_;
    status_.Update(status);
    return status_.ok();
  }

  bool HasWork() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    constexpr int64_t kMostUnsentCopies = 4;
    if (!status_.ok()) return running_ == 0;
    if (phase_ == Phase::kConverting)
      return running_ == 0 && outbox_.open_parcels() < kMostUnsentCopies;
    return CanAdvance() || CanStartBand() || std::ranges::any_of(slots_, &Slot::has_work);
  }

  // For cache locality, a worker prefers the band that it last started. Failing that it starts a
  // new band, and only then helps with the oldest one that has tiles left.
  void DoWork(int worker) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    HP_DCHECK(worker >= 0 && worker < std::ssize(last_slot_));
    if (!status_.ok()) {
      Close();
    } else if (phase_ == Phase::kConverting) {
      ConvertOutputs();
    } else if (CanAdvance()) {
      Advance(worker);
    } else if (const size_t own = last_slot_[worker];
               own < slots_.size() && slots_[own].has_work()) {
      WorkOn(slots_[own], worker);
    } else if (CanStartBand()) {
      StartBand(worker);
    } else {
      const auto age = [](const Slot& slot) {
        return std::pair(!slot.has_work(), slot.band.begin);
      };
      WorkOn(*std::ranges::min_element(slots_, {}, age), worker);
    }
  }

  bool in_last_stage() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return stage_ + 1 == std::ssize(plan_.stages);
  }

  bool CanAdvance() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return running_ == 0 && bands_in_flight_ == 0 && next_row_ == stage_rows_ &&
           (!in_last_stage() || arrivals_.empty());
  }

  // Ends the stage, if one is running, and begins the next or ends the job.
  void Advance(int worker) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const bool prepares = phase_ == Phase::kPreparing;
    const bool ends_job = in_last_stage();
    const Band whole_stage{stage_, 0, 0, stage_rows_};
    std::vector<Piece> pieces;
    std::optional<Banding> banding;  // of the next stage, once it has begun
    const bool ok = Unlocked([&]() -> absl::Status {
      if (!prepares)
        HP_RETURN_IF_ERROR(
            outputs_.Fetch(*runner_, whole_stage, /*in_order=*/false, worker, pieces));
      if (ends_job) return outputs_.Collect(runner_.get(), pieces);
      if (prepares) {
        HP_ASSIGN_OR_RETURN(const Runner::Readiness readiness, GetReady());
        if (readiness == Runner::Readiness::kNotYet) return absl::OkStatus();
      }
      HP_ASSIGN_OR_RETURN(banding, runner_->BeginStage(whole_stage.stage + 1));
      return absl::OkStatus();
    });
    if (ok && !pieces.empty()) outbox_.Fill(outbox_.Open(), std::move(pieces));
    if (ok && ends_job && outputs_.has_more_to_convert()) {
      phase_ = Phase::kConverting;
      return;
    }
    if (!ok || ends_job) return Close();
    if (!banding) return;  // the next RunTile() asks the device again
    HP_DCHECK(banding->rows > 0 && banding->slots > 0 && banding->passes > 0);
    phase_ = Phase::kRunning;
    ++stage_;
    banding_ = *banding;
    slots_.assign(banding_.slots, {});
    stage_rows_ = plan_.stages[stage_].rows;
    stage_streams_ = outputs_.StreamsFrom(stage_);
    SetNextRow(0);
  }

  absl::StatusOr<Runner::Readiness> GetReady() {
    if (runner_ == nullptr) {
      HP_ASSIGN_OR_RETURN(runner_, device_.Prepare(job_));
    }
    return runner_->GetReady();
  }

  void ConvertOutputs() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::vector<Piece> pieces;
    const auto convert = [&] {
      runner_.reset();
      return outputs_.ConvertSome(pieces);
    };
    if (!Unlocked(convert)) return;
    if (!pieces.empty()) outbox_.Fill(outbox_.Open(), std::move(pieces));
    if (!outputs_.has_more_to_convert()) Close();
  }

  void Close() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    HP_DCHECK(running_ == 0);
    Unlocked([&] {
      runner_.reset();
      return absl::OkStatus();
    });
    phase_ = Phase::kFinished;
  }

  int64_t NextBandEnd() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return std::min(next_row_ + banding_.rows, stage_rows_);
  }

  void SetNextRow(int64_t row) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    next_row_ = row;
    if (row == stage_rows_) return;
    for (auto& [argument, arrival] : arrivals_) {
      arrival.needed = plan_.ElementsRead(argument, stage_, row, NextBandEnd());
    }
  }

  bool CanStartBand() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto suffices = [](const auto& entry) {
      return entry.second.arrived >= entry.second.needed;
    };
    return next_row_ < stage_rows_ && bands_in_flight_ < banding_.slots &&
           (!stage_streams_ || outbox_.open_parcels() < banding_.unsent_bands()) &&
           std::ranges::all_of(arrivals_, suffices);
  }

  void StartBand(int worker) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    int index = last_slot_[worker];
    if (index >= banding_.slots || slots_[index].in_use) {
      index = static_cast<int>(std::ranges::find(slots_, false, &Slot::in_use) - slots_.begin());
    }
    last_slot_[worker] = index;
    Slot& slot = slots_[index];
    slot = {.in_use = true,
            .band = {stage_, index, next_row_, NextBandEnd(), jobs_},
            .parcel = stage_streams_ ? outbox_.Open() : 0};
    ++bands_in_flight_;
    SetNextRow(slot.band.end);
    if (!Unlocked([&] { return runner_->BeginBand(slot.band); })) return;
    GoOn(slot, worker);
    if (status_.ok() && slot.started < slot.tiles) WorkOn(slot, worker);
  }

  // The band and the pass of `slot` do not change while one of its tiles runs.
  void WorkOn(Slot& slot, int worker) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    HP_DCHECK(slot.has_work());
    if (!std::exchange(slot.is_between_passes, false)) {
      const int64_t tile = slot.started++;
      if (!Unlocked([&] { return runner_->RunTile(slot.band, slot.pass, tile, worker); })) return;
      if (++slot.ended < slot.tiles) return;
      slot.tiles = slot.started = slot.ended = 0;
      ++slot.pass;
    }
    GoOn(slot, worker);
  }

  // Takes a band on from the start of `slot.pass`: through brief passes, which are not worth
  // offering to other workers, and then to the next pass's tiles, a stop, or the band's end.
  void GoOn(Slot& slot, int worker) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    constexpr int kMostBriefPasses = 32;
    const bool stopping = jobs_ > 1;
    const int end = std::min(banding_.passes, slot.pass + kMostBriefPasses);
    const auto runs_here = [&](int pass) {
      return pass < end && runner_->IsBrief(slot.band, pass) &&
             !(stopping && runner_->SharingOf(slot.band, pass));
    };
    if (int pass = slot.pass; runs_here(pass)) {
      const auto run = [&]() -> absl::Status {
        do {
          const int64_t tiles = runner_->TileCount(slot.band, pass);
          for (int64_t tile = 0; tile < tiles; ++tile) {
            HP_RETURN_IF_ERROR(runner_->RunTile(slot.band, pass, tile, worker));
          }
        } while (runs_here(++pass));
        return absl::OkStatus();
      };
      if (!Unlocked(run)) return;
      slot.pass = pass;
    }
    if (slot.pass == banding_.passes) return EndBand(slot, worker);
    if (jobs_ > 1) slot.sharing = runner_->SharingOf(slot.band, slot.pass);
    if (!slot.sharing) OfferTiles(slot);
  }

  void OfferTiles(Slot& slot) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    slot.sharing.reset();
    slot.tiles = runner_->TileCount(slot.band, slot.pass);
    HP_DCHECK(slot.tiles > 0);
  }

  void EndBand(Slot& slot, int worker) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (stage_streams_) {
      std::vector<Piece> pieces;
      if (!Unlocked([&] {
            return outputs_.Fetch(*runner_, slot.band, /*in_order=*/true, worker, pieces);
          }))
        return;
      outbox_.Fill(slot.parcel, std::move(pieces));
    }
    slot.in_use = false;
    --bands_in_flight_;
  }

  Device& device_;
  const Job job_;
  const Plan& plan_;
  const Events events_;
  // These two change only when no other call into the device is running.
  std::unique_ptr<Runner> runner_;
  Outputs outputs_;
  // They change under the lock. Spinning workers read them, so they have their own cache line.
  alignas(kCacheLineBytes) std::atomic<Activity> activity_ = Activity::kHasWork;
  std::atomic<bool> has_failed_ = false;

  alignas(kCacheLineBytes) Mutex mutex_{Mutex::Waiting::kSpinFirst};
  int jobs_ ABSL_GUARDED_BY(mutex_) = 1;  // of its cohort; bands stop if there are several
  Phase phase_ ABSL_GUARDED_BY(mutex_) = Phase::kPreparing;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  int running_ ABSL_GUARDED_BY(mutex_) = 0;  // calls into the device
  // RunTile() has found no work, or TakePiece() no piece, so the matching event must fire when
  // there is some.
  bool starved_ ABSL_GUARDED_BY(mutex_) = false;
  bool reader_waits_ ABSL_GUARDED_BY(mutex_) = true;
  std::map<int, Arrival> arrivals_ ABSL_GUARDED_BY(mutex_);  // by argument
  Outbox outbox_ ABSL_GUARDED_BY(mutex_);

  int stage_ ABSL_GUARDED_BY(mutex_) = -1;
  int64_t stage_rows_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stage_streams_ ABSL_GUARDED_BY(mutex_) = false;
  Banding banding_ ABSL_GUARDED_BY(mutex_);
  int64_t next_row_ ABSL_GUARDED_BY(mutex_) = 0;
  int bands_in_flight_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Slot> slots_ ABSL_GUARDED_BY(mutex_);
  std::vector<int> last_slot_ ABSL_GUARDED_BY(mutex_);  // by worker
};

Execution::Execution(Device& device, Job job, Events events)
    : state_(std::make_unique<State>(device, std::move(job), std::move(events))) {}
Execution::~Execution() = default;

TileResult Execution::RunTile(int worker) { return state_->RunTile(worker); }
bool Execution::worth_a_turn() const {
  const Activity now = activity();
  return now == Activity::kHasWork || now == Activity::kFinished;
}
void Execution::InputArrived(int argument, int64_t elements) {
  state_->InputArrived(argument, elements);
}
std::optional<Piece> Execution::TakePiece() { return state_->TakePiece(); }
void Execution::Cancel(const absl::Status& reason) { state_->Cancel(reason); }
absl::Status Execution::status() const { return state_->status(); }
TensorHandle Execution::result(int output) const { return state_->result(output); }

Execution::Activity Execution::activity() const { return state_->activity(); }
bool Execution::Watch() { return state_->Watch(); }
void Execution::StartStopping(int jobs) { state_->StartStopping(jobs); }
std::optional<Execution::Stop> Execution::stop() const { return state_->stop(); }
void Execution::EndStopping() { state_->EndStopping(); }
bool Execution::BeginJoint(const Stop& stop) { return state_->BeginJoint(stop); }
void Execution::EndJoint(const Stop& stop, const absl::Status& status) {
  state_->EndJoint(stop, status);
}
void Execution::AbandonJoint(const Stop& stop) { state_->AbandonJoint(stop); }
bool Execution::has_failed() const { return state_->has_failed(); }

}  // namespace halfpipe
