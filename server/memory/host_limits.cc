#include "server/memory/host_limits.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <string>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_split.h"

namespace halfpipe {
namespace {

namespace fs = std::filesystem;

// The file's `index`-th number. "Unlimited" is "max" in v2 and -1 in v1; both give nullopt.
std::optional<int64_t> ReadPositive(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  int64_t value = 0;
  for (int i = 0; i <= index; ++i) file >> value;
  return file && value > 0 ? std::optional(value) : std::nullopt;
}

std::optional<double> Ratio(std::optional<int64_t> quota, std::optional<int64_t> period) {
  if (!quota || !period) return std::nullopt;
  return static_cast<double>(*quota) / static_cast<double>(*period);
}

template <typename T>
void Tighten(std::optional<T>& limit, std::optional<T> other) {
  if (other && (!limit || *other < *limit)) limit = other;
}

void ReadGroup(const fs::path& group, CgroupLimits& limits) {
  Tighten(limits.memory_bytes, ReadPositive(group / "memory.max"));
  Tighten(limits.memory_bytes, ReadPositive(group / "memory.limit_in_bytes"));
  Tighten(limits.cpus, Ratio(ReadPositive(group / "cpu.max"), ReadPositive(group / "cpu.max", 1)));
  Tighten(limits.cpus, Ratio(ReadPositive(group / "cpu.cfs_quota_us"),
                             ReadPositive(group / "cpu.cfs_period_us")));
}

// A container may see its own group as the root of the mount, under a path that does not exist
// there, so every level counts.
void ReadGroups(fs::path folder, const fs::path& group, CgroupLimits& limits) {
  ReadGroup(folder, limits);
  for (const fs::path& level : group.relative_path()) ReadGroup(folder /= level, limits);
}

int AffinityCpus() {
  std::array<cpu_set_t, 8> mask{};  // 8,192 CPUs, the most that Linux is built for
  if (sched_getaffinity(0, sizeof(mask), mask.data()) != 0) return 1;
  return CPU_COUNT_S(sizeof(mask), mask.data());
}

}  // namespace

CgroupLimits ReadCgroupLimits(const fs::path& root) {
  const fs::path mounts = root / "sys/fs/cgroup";
  CgroupLimits limits;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    // "4:cpu,cpuacct:/group" in v1, and "0::/group" in v2.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::vector<std::string> controllers = absl::StrSplit(fields[1], ',');
    for (const char* controller : {"", "cpu", "memory"}) {
      if (absl::c_linear_search(controllers, controller)) {
        ReadGroups(mounts / controller, fields[2], limits);
      }
    }
  }
  return limits;
}

int DefaultThreads(const CgroupLimits& limits) {
  // Threads beyond the quota would be throttled together, and every call would stall with them.
  const double cpus = AffinityCpus();
  return std::max(1, static_cast<int>(std::min(cpus, limits.cpus.value_or(cpus))));
}

bool HasCpuToSpare(const CgroupLimits& limits, int threads) {
  const int cpus = AffinityCpus();
  return threads <= cpus && (!limits.cpus || *limits.cpus >= std::min(cpus, threads + 1));
}

int64_t DefaultMemoryLimit(const CgroupLimits& limits) {
  const int64_t host = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min(host, limits.memory_bytes.value_or(host)) / 4 * 3;
}

int64_t ResidentSetBytes() {
  int64_t pages = 0;
  int64_t resident_pages = 0;
  int64_t file_pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> resident_pages >> file_pages;
  return (resident_pages - file_pages) * sysconf(_SC_PAGESIZE);
}

}  // namespace halfpipe
