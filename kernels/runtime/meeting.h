// Some members of a cohort, while they take joint passes.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "kernels/runtime/execution.h"

namespace halfpipe {

// The members count as running until End(). Calls of RunTile() may be concurrent with each other
// and with the methods that count tiles, which the cohort calls under its lock.
class Meeting {
 public:
  struct Part {
    std::shared_ptr<Execution> execution;
    Execution::Stop stop;
  };

  // Of the stopped members, it takes those that are furthest behind and read the same weight. Null
  // if they have resumed, each by itself.
  static std::unique_ptr<Meeting> Begin(Device& device, std::vector<Part> stopped);

  explicit Meeting(Device& device) : device_(device) {}

  size_t size() const { return parts_.size(); }
  bool has_tile() const { return started_ < tiles_; }
  // Takes the worker's own next tile, or else another's. Tiles are dealt out in turn, so that a
  // worker gets the same part of each product.
  int64_t TakeTile(int worker);
  // Returns whether that was the last.
  bool EndTile() { return ++ended_ == tiles_; }
  bool all_failed() const;
  // If every member is cancelled, drops the tiles that have not started, and returns true.
  bool GiveUp();
  void RunTile(int64_t tile, int worker) { pass_->RunTile(tile, worker); }

  // These two are for after the last tile. If the very next pass of each member reads one weight
  // again, as with a model's query and key, Continue() joins those and returns true. That is much
  // quicker than a new meeting, whose members' state is spread over the cores' caches.
  bool Continue();
  void End();

 private:
  // Returns false, and keeps no pass, if the device declines.
  bool Join(std::span<const JobPass> passes);

  Device& device_;
  std::vector<Part> parts_;
  std::unique_ptr<JointPass> pass_;
  int64_t tiles_ = 0;
  int64_t started_ = 0;
  int64_t ended_ = 0;
  absl::InlinedVector<int64_t, 16> next_tiles_;  // by worker
};

}  // namespace halfpipe
