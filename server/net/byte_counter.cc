#include "server/net/byte_counter.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <climits>
#include <utility>

namespace halfpipe {

ByteCounter::ByteCounter(int socket, bool is_unix) : socket_(socket), is_unix_(is_unix) {
  if (is_unix_) ResetPeekOffset();
}

std::optional<int64_t> ByteCounter::Take() { return is_unix_ ? TakeUnix() : TakeTcp(); }

std::optional<int64_t> ByteCounter::TakeTcp() {
  tcp_info info{};
  socklen_t size = sizeof(info);
  if (getsockopt(socket_, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return std::nullopt;
  const auto total = static_cast<int64_t>(info.tcpi_bytes_received);
  if (total < last_reading_) return std::nullopt;  // the descriptor has been reused
  return total - std::exchange(last_reading_, total);
}

// Linux keeps no byte count for a Unix socket, but each read lowers SO_PEEK_OFF by its size. gRPC
// never peeks, so the offset can serve as a countdown. It is -1 if the descriptor has been reused
// for another socket.
std::optional<int64_t> ByteCounter::TakeUnix() {
  int offset = -1;
  socklen_t size = sizeof(offset);
  getsockopt(socket_, SOL_SOCKET, SO_PEEK_OFF, &offset, &size);
  if (offset < 0 || offset > last_reading_) return std::nullopt;
  const int64_t bytes = std::exchange(last_reading_, offset) - offset;
  if (offset < INT_MAX / 4 * 3) ResetPeekOffset();
  return bytes;
}

void ByteCounter::ResetPeekOffset() {
  const int offset = INT_MAX;
  setsockopt(socket_, SOL_SOCKET, SO_PEEK_OFF, &offset, sizeof(offset));
  last_reading_ = offset;
}

}  // namespace halfpipe
