// A real server for the SDK's tests.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace halfpipe {

// Listens on a free loopback port, and dies with this object or this process.
class ServerProcess {
 public:
  // Does not wait until the server is ready.
  explicit ServerProcess(std::vector<std::string> flags = {});
  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;
  ~ServerProcess() { Kill(); }

  const std::string& address() const { return address_; }
  // Ends it as a crash would.
  void Kill();
  // Sends SIGTERM, and does not wait for the end.
  void Drain() const;
  // Starts a new process at the same address, and kills the old one if it lives.
  void Restart();

 private:
  std::string address_;
  std::vector<std::string> command_;
  pid_t pid_ = 0;
};

}  // namespace halfpipe
