#include "client/replicas.h"

#include <netdb.h>

#include <algorithm>
#include <array>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/address.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"

namespace halfpipe {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kRefreshPeriod = std::chrono::seconds(5);
// How long a replica is skipped after it has failed a call.
constexpr auto kRest = std::chrono::seconds(1);

absl::StatusOr<std::set<std::string>> Resolve(const std::string& name) {
  if (IsSocketPath(name)) return std::set{name};
  const size_t colon = name.rfind(':');
  const std::string host(absl::StripSuffix(absl::StripPrefix(name.substr(0, colon), "["), "]"));
  const std::string port = name.substr(colon + 1);
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port.c_str(), &hints, &first); error != 0) {
    return absl::UnavailableError(absl::StrCat("cannot resolve ", name, ": ", gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::set<std::string> addresses;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    std::array<char, NI_MAXHOST> ip{};
    if (getnameinfo(entry->ai_addr, entry->ai_addrlen, ip.data(), ip.size(), nullptr, 0,
                    NI_NUMERICHOST) == 0) {
      addresses.insert(entry->ai_family == AF_INET6 ? absl::StrCat("ipv6:[", ip.data(), "]:", port)
                                                    : absl::StrCat("ipv4:", ip.data(), ":", port));
    }
  }
  if (addresses.empty()) return absl::UnavailableError(name + " has no IP address");
  return addresses;
}

}  // namespace

bool UploadGate::Enter(absl::Time deadline) {
  const MutexLock lock(mutex_);
  while (uploading_ && upload_ended_.WaitUntil(mutex_, absl::ToChronoTime(deadline))) continue;
  return !std::exchange(uploading_, true);
}

void UploadGate::Leave() {
  const MutexLock lock(mutex_);
  HP_DCHECK(uploading_);
  uploading_ = false;
  upload_ended_.NotifyAll();
}

absl::StatusOr<std::unique_ptr<ReplicaSet>> ReplicaSet::Create(std::vector<std::string> names,
                                                               const ChannelSecurity& security) {
  if (names.empty()) return absl::InvalidArgumentError("the list of replicas is empty");
  for (const std::string& name : names) HP_RETURN_IF_ERROR(CheckAddress(name));
  std::unique_ptr<ReplicaSet> set(new ReplicaSet(std::move(names), security));
  absl::Status resolved = set->Refresh();
  {
    const MutexLock lock(set->mutex_);
    if (set->replicas_.empty()) return resolved;
  }
  set->refresher_ = std::thread(&ReplicaSet::RefreshUntilStopped, set.get());
  return set;
}

ReplicaSet::ReplicaSet(std::vector<std::string> names, ChannelSecurity security)
    : names_(std::move(names)), security_(std::move(security)), groups_(names_.size()) {}

ReplicaSet::~ReplicaSet() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  stop_.NotifyOne();
  if (refresher_.joinable()) refresher_.join();
}

std::shared_ptr<Replica> ReplicaSet::Pick() {
  const Clock::time_point rested = Clock::now() - kRest;
  const auto rank = [&](const Replica& replica) {
    const Clock::time_point failed_at = replica.failed_at;
    const bool good = replica.connection.Connected() && failed_at < rested;
    return std::tuple(!good, good ? Clock::time_point() : failed_at,
                      replica.calls_in_flight.load());
  };
  const MutexLock lock(mutex_);
  HP_DCHECK(!replicas_.empty());
  size_t best = (turn_ + 1) % replicas_.size();
  auto best_rank = rank(*replicas_[best]);
  for (size_t step = 2; step <= replicas_.size(); ++step) {
    const size_t index = (turn_ + step) % replicas_.size();
    if (const auto candidate = rank(*replicas_[index]); candidate < best_rank) {
      best = index;
      best_rank = candidate;
    }
  }
  turn_ = best;
  return replicas_[best];
}

bool ReplicaSet::AnyUntriedSince(Clock::time_point time) {
  const MutexLock lock(mutex_);
  return std::ranges::any_of(replicas_,
                             [&](const auto& replica) { return replica->failed_at.load() < time; });
}

absl::Status ReplicaSet::Refresh() {
  absl::Status status;
  Group all;
  for (size_t i = 0; i < names_.size(); ++i) {
    const absl::StatusOr<std::set<std::string>> addresses = Resolve(names_[i]);
    status.Update(addresses.status());
    if (addresses.ok()) {
      std::set<std::string> added = *addresses;
      std::erase_if(groups_[i], [&](const auto& replica) {
        return added.erase(replica->connection.address()) == 0;
      });
      for (const std::string& address : added) {
        groups_[i].push_back(
            std::make_shared<Replica>(address, IsSocketPath(address) ? "" : names_[i], security_));
      }
    }
    all.insert(all.end(), groups_[i].begin(), groups_[i].end());
  }
  const MutexLock lock(mutex_);
  replicas_.swap(all);
  return status;
}

void ReplicaSet::RefreshUntilStopped() {
  while (WaitForNextRefresh()) Refresh().IgnoreError();
}

bool ReplicaSet::WaitForNextRefresh() {
  const Clock::time_point due = Clock::now() + kRefreshPeriod;
  const MutexLock lock(mutex_);
  while (!stopping_ && stop_.WaitUntil(mutex_, due)) continue;
  return !stopping_;
}

}  // namespace halfpipe
