#include "tests/server_process.h"

#include <arpa/inet.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <system_error>
#include <utility>

namespace halfpipe {
namespace {

int Checked(int result) {
  if (result < 0) throw std::system_error(errno, std::generic_category());
  return result;
}

std::string FreeAddress() {
  const int probe = Checked(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof(address);
  Checked(bind(probe, reinterpret_cast<sockaddr*>(&address), size));
  Checked(getsockname(probe, reinterpret_cast<sockaddr*>(&address), &size));
  close(probe);
  return "127.0.0.1:" + std::to_string(ntohs(address.sin_port));
}

}  // namespace

ServerProcess::ServerProcess(std::vector<std::string> flags)
    : address_(FreeAddress()), command_(std::move(flags)) {
  command_.insert(command_.begin(), {HALFPIPE_SERVER_PATH, "--listen=" + address_});
  Restart();
}

void ServerProcess::Kill() {
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  waitpid(std::exchange(pid_, 0), nullptr, 0);
}

void ServerProcess::Drain() const {
  if (pid_ != 0) kill(pid_, SIGTERM);
}

void ServerProcess::Restart() {
  Kill();
  std::vector<char*> words;
  words.reserve(command_.size() + 1);
  for (std::string& word : command_) words.push_back(word.data());
  words.push_back(nullptr);
  pid_ = Checked(fork());
  if (pid_ != 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  execv(words[0], words.data());
  _exit(EXIT_FAILURE);
}

}  // namespace halfpipe
