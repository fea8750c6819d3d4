#include "kernels/runtime/meeting.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

namespace halfpipe {
namespace {

template <typename T>
using ByMember = absl::InlinedVector<T, 32>;

bool HasFailed(const Meeting::Part& part) { return part.execution->has_failed(); }

}  // namespace

std::unique_ptr<Meeting> Meeting::Begin(Device& device, std::vector<Part> stopped) {
  if (stopped.empty()) return nullptr;
  const auto progress = [](const Part& part) {
    return std::pair(part.stop.sharing.order, part.stop.pass.band.begin);
  };
  const Sharing::Weight weight =
      std::ranges::min_element(stopped, {}, progress)->stop.sharing.weight;
  ByMember<JobPass> passes;
  auto meeting = std::make_unique<Meeting>(device);
  meeting->parts_.reserve(stopped.size());
  for (Part& part : stopped) {
    if (part.stop.sharing.weight != weight || !part.execution->BeginJoint(part.stop)) continue;
    passes.push_back(part.stop.pass);
    meeting->parts_.push_back(std::move(part));
  }
  if (passes.size() > 1 && meeting->Join(passes)) return meeting;
  for (const Part& part : meeting->parts_) part.execution->AbandonJoint(part.stop);
  return nullptr;
}

bool Meeting::Join(std::span<const JobPass> passes) {
  pass_ = device_.Join(passes);
  if (pass_ == nullptr) return false;
  tiles_ = pass_->tile_count();
  started_ = ended_ = 0;
  next_tiles_.resize(device_.description().parallelism);
  std::iota(next_tiles_.begin(), next_tiles_.end(), 0);
  return true;
}

int64_t Meeting::TakeTile(int worker) {
  const int workers = static_cast<int>(next_tiles_.size());
  while (next_tiles_[worker] >= tiles_) worker = (worker + 1) % workers;
  ++started_;
  return std::exchange(next_tiles_[worker], next_tiles_[worker] + workers);
}

bool Meeting::all_failed() const { return std::ranges::all_of(parts_, HasFailed); }

bool Meeting::GiveUp() {
  if (!all_failed()) return false;
  tiles_ = started_;
  return true;
}

bool Meeting::Continue() {
  ByMember<JobPass> passes;
  ByMember<Sharing> sharings;
  for (int member = 0; const Part& part : parts_) {
    JobPass next = part.stop.pass;
    next.pass += part.stop.sharing.passes;
    if (next.pass == part.stop.end_pass || HasFailed(part)) return false;
    const std::optional<Sharing> sharing = next.runner->SharingOf(next.band, next.pass);
    if (!sharing || (member > 0 && sharing->weight != sharings.front().weight)) return false;
    if (!pass_->status(member++).ok()) return false;
    passes.push_back(next);
    sharings.push_back(*sharing);
  }
  pass_.reset();
  if (!Join(passes)) return false;
  for (size_t member = 0; member < parts_.size(); ++member) {
    parts_[member].stop.pass = passes[member];
    parts_[member].stop.sharing = sharings[member];
  }
  return true;
}

void Meeting::End() {
  // The pass may use the members' runners until it is destroyed.
  ByMember<absl::Status> statuses(parts_.size());
  for (int member = 0; pass_ != nullptr && member < std::ssize(parts_); ++member) {
    if (!HasFailed(parts_[member])) statuses[member] = pass_->status(member);
  }
  pass_.reset();
  for (size_t member = 0; member < parts_.size(); ++member) {
    parts_[member].execution->EndJoint(parts_[member].stop, statuses[member]);
  }
}

}  // namespace halfpipe
