// Counts the bytes that have arrived on a socket that gRPC reads, by asking the kernel.
#pragma once

#include <cstdint>
#include <optional>

namespace halfpipe {

// gRPC owns the socket and may close it at any time. Not thread-safe.
class ByteCounter {
 public:
  // Construct it before gRPC first reads from `socket`.
  ByteCounter(int socket, bool is_unix);

  // The bytes since the last call, or nothing if the socket has been closed.
  std::optional<int64_t> Take();

 private:
  std::optional<int64_t> TakeTcp();
  std::optional<int64_t> TakeUnix();
  void ResetPeekOffset();

  int socket_;
  bool is_unix_;
  int64_t last_reading_ = 0;
};

}  // namespace halfpipe
