#include "kernels/cuda/runner/joint_flight.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace halfpipe::cuda {
namespace {

class JointFlight final : public JointPass {
 public:
  JointFlight(Gpu& gpu, std::vector<Flight> flights) : gpu_(gpu) {
    members_.reserve(flights.size());
    for (Flight& flight : flights) members_.push_back({std::move(flight)});
  }

  int64_t tile_count() const override { return 1; }

  void RunTile(int64_t /*tile*/, int /*worker*/) override {
    std::unique_ptr<Replay> replay =
        gpu_.replays().Take(members_.front().flight.job().job.plan, Replay::User::kCohort);
    replay->graphs.BeginJob();
    const absl::Status status = gpu_.WithStream(
        [&](Stream& stream) {
          Enqueue(stream);
          return absl::OkStatus();
        },
        gpu_.tuning().graphs ? &replay->graphs : nullptr);
    gpu_.replays().Return(std::move(replay));
    for (Member& member : members_) {
      // The stream's own error explains any other.
      if (!status.ok()) member.status = status;
      member.status.Update(member.flight.IndexStatus());
    }
  }

  absl::Status status(int member) const override { return members_[member].status; }

 private:
  struct Member {
    Flight flight;
    // After an error, nothing more of it is queued.
    absl::Status status;
    // Of the product that it has stopped before.
    std::optional<Sharing> sharing;
  };
  using Members = std::vector<Member*>;

  void Enqueue(Stream& stream) {
    Members flying;
    for (Member& member : members_) {
      member.status = member.flight.Begin(stream);
      flying.push_back(&member);
    }
    // Callers come back in any order, and take the same blocks as before. In the order of those,
    // few nodes of the graphs need a patch.
    std::ranges::sort(flying, {},
                      [](const Member* member) { return member->flight.job().memory.block(); });
    for (Members group = flying;;) {
      for (Member* member : group) Advance(*member);
      std::erase_if(flying, [](const Member* member) { return !member->sharing; });
      if (flying.empty()) return;
      // Those that are furthest behind go first, so that all meet again after their plans differ.
      const Sharing::Weight weight = std::ranges::min(flying, {}, [](const Member* member) {
                                       return member->sharing->order;
                                     })->sharing->weight;
      group = flying;
      std::erase_if(group, [&](const Member* member) { return member->sharing->weight != weight; });
      Multiply(group, weight.lines);
    }
  }

  static void Advance(Member& member) {
    member.sharing.reset();
    if (!member.status.ok()) return;
    const absl::StatusOr<std::optional<Sharing>> sharing = member.flight.Advance();
    member.status = sharing.status();
    if (sharing.ok()) member.sharing = *sharing;
  }

  static void Multiply(const Members& group, const Lines& weight) {
    if (group.size() > 1) {
      std::vector<WeightProduct> products;
      products.reserve(group.size());
      for (const Member* member : group) products.push_back(member->flight.product());
      const absl::Status status = EnqueueJointProduct(products, weight);
      if (!absl::IsResourceExhausted(status)) {
        for (Member* member : group) member->status = status;
        return;
      }
    }
    for (Member* member : group) {
      const WeightProduct& own = member->flight.product();
      member->status = own.kernel.Enqueue(own.launch, own.shape, own.views);
    }
  }

  Gpu& gpu_;
  std::vector<Member> members_;
};

}  // namespace

std::unique_ptr<JointPass> MakeJointFlight(Gpu& gpu, std::vector<Flight> flights) {
  int64_t bytes = 0;
  for (const Flight& flight : flights) bytes += flight.job().memory.BytesToCome();
  if (!gpu.context().MakeRoom(bytes)) return nullptr;
  return std::make_unique<JointFlight>(gpu, std::move(flights));
}

}  // namespace halfpipe::cuda
