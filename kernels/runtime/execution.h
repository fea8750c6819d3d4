// Drives one job through a device: decides which tiles may run, and which results may be sent.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "halfpipe/tensor.h"
#include "kernels/runtime/device.h"

namespace halfpipe {

// One or more consecutive elements of a streamed output.
struct Piece {
  int output = 0;
  int64_t offset = 0;
  Tensor elements;
};

// The outcome of asking a job, or any other task, to run one tile.
enum class TileResult : uint8_t {
  kRan,
  kWaitingForTiles,   // other workers' tiles must end first, which is soon
  kWaitingForCaller,  // for InputArrived(), TakePiece() or another job
  kFinished,  // succeeded or failed; no tile is running, and the device's memory is released
};

// A job as its workers and its caller see it. Thread-safe; only RunTile() does real work.
class JobProgress {
 public:
  // Called with no lock held, from within any method below.
  struct Events {
    // There is work again after some RunTile() found none.
    std::function<void()> runnable;
    // There is a piece again after TakePiece() found none, or for the first time.
    std::function<void()> piece_ready;
  };

  virtual ~JobProgress() = default;

  // Does one bounded piece of work, if there is any. `worker` is as for Runner::RunTile(). Once the
  // job has ended, every call returns kFinished. No event reports the end, so someone must call
  // this to learn of it.
  virtual TileResult RunTile(int worker) = 0;
  // Whether RunTile() would probably find work or the end. A lock-free hint for a worker that spins
  // on kWaitingForTiles.
  virtual bool worth_a_turn() const = 0;
  // Whether only InputArrived() or TakePiece() can move the job on. A lock-free hint too.
  virtual bool waits_for_caller() const = 0;

  // The first `elements` elements of an arriving argument are in place.
  virtual void InputArrived(int argument, int64_t elements) = 0;
  // Each output's pieces come in order. Some may remain after kFinished.
  virtual std::optional<Piece> TakePiece() = 0;
  // Starts no more tiles. An earlier error takes precedence, and a finished job keeps its status.
  virtual void Cancel(const absl::Status& reason) = 0;

  // These two are valid from kFinished on. A job succeeds only after all its arguments have
  // arrived.
  virtual absl::Status status() const = 0;
  // An output with Delivery::kKeep, if status() is OK. It may share an argument's memory. Of an
  // output with a prefix, it is the rest.
  virtual TensorHandle result(int output) const = 0;
};

// A band starts only when its inputs have arrived and the reader has kept up with earlier pieces,
// so no worker ever waits for the network.
class Execution final : public JobProgress {
 public:
  enum class Activity : uint8_t {
    kHasWork,
    kBusy,     // it has no work until its running tiles end
    kStopped,  // it has no work until its cohort deals with stop()
    kWaitingForCaller,
    kFinished,
  };
  // A band that waits before a pass that it could share.
  struct Stop {
    JobPass pass;
    Sharing sharing;
    int end_pass = 0;  // of the band
  };

  // Cheap: the device prepares the job in the first tile. `device` outlives the execution.
  Execution(Device& device, Job job, Events events);
  ~Execution() override;

  TileResult RunTile(int worker) override;
  bool worth_a_turn() const override;
  bool waits_for_caller() const override { return activity() == Activity::kWaitingForCaller; }
  void InputArrived(int argument, int64_t elements) override;
  std::optional<Piece> TakePiece() override;
  void Cancel(const absl::Status& reason) override;
  absl::Status status() const override;
  TensorHandle result(int output) const override;

  // The rest is for a Cohort. The first five fire no event, and the first two take no lock.
  Activity activity() const;
  bool has_failed() const;
  // Returns false if the job is busy, and then the `runnable` event fires when it has work again.
  bool Watch();
  // Until EndStopping(), bands stop before passes that they could share. `jobs` is the size of the
  // cohort, and calling this again updates it.
  void StartStopping(int jobs);
  // The oldest stopped band, if the activity is kStopped.
  std::optional<Stop> stop() const;
  void EndStopping();
  // The job counts as running from BeginJoint() to one of the other two. EndJoint() moves the band
  // past the shared passes, and AbandonJoint() lets it run them by itself. BeginJoint() returns
  // false, and does nothing, if the job has been cancelled since stop().
  bool BeginJoint(const Stop& stop);
  void EndJoint(const Stop& stop, const absl::Status& status);
  void AbandonJoint(const Stop& stop);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace halfpipe
