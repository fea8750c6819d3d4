// What a kernel that was compiled for the host calls back into.
#pragma once

namespace halfpipe::kernel {

struct HostThread {
  int thread = 0;
  long long block = 0;
  long long blocks = 0;
  void (*sync_block)() = nullptr;
  long long (*exchange)(long long value, int mask) = nullptr;
  // Does not return unless the device may touch these bytes.
  void (*check_access)(long long address, long long bytes, long long alignment) = nullptr;
};

// The one symbol that such a kernel exports.
struct HostKernel {
  void (*run)(const HostThread* host, const void* parameter);
  unsigned long parameter_bytes;
};

}  // namespace halfpipe::kernel
