// How much of the machine this process may use.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace halfpipe {

// The tightest limits on the process's control group and the groups above it.
struct CgroupLimits {
  std::optional<double> cpus;
  std::optional<int64_t> memory_bytes;
};

// Reads cgroup v1 and v2 from `root`/proc/self/cgroup and `root`/sys/fs/cgroup.
CgroupLimits ReadCgroupLimits(const std::filesystem::path& root = "/");

// The CPUs of the affinity mask, or the quota rounded down if that is less. At least 1.
int DefaultThreads(const CgroupLimits& limits);
// Whether this many threads can spin with no harm to useful work: each has a core, and together
// with the threads that serve RPCs they cannot use up the quota.
bool HasCpuToSpare(const CgroupLimits& limits, int threads);
// Three quarters of the host's memory or the group's, whichever is less.
int64_t DefaultMemoryLimit(const CgroupLimits& limits);

// The memory that the process has in use, without the files that it maps.
int64_t ResidentSetBytes();

}  // namespace halfpipe
