#include "client/cli/signals.h"

#include <pthread.h>

#include <csignal>
#include <cstdlib>
#include <thread>

#include "kernels/tensor/file/output_file.h"

namespace halfpipe::cli {

void CleanUpOnSignals() {
  // A file-size limit then fails the write, as a full disk does, instead of ending the process.
  std::signal(SIGXFSZ, SIG_IGN);

  sigset_t fatal;
  sigemptyset(&fatal);
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) {
    // A signal that the parent has us ignore, as nohup does, stays ignored.
    struct sigaction inherited{};
    sigaction(number, nullptr, &inherited);
    if (inherited.sa_handler != SIG_IGN) sigaddset(&fatal, number);
  }
  // Later threads inherit the mask, so only this one takes the signals. Unlike a handler, it can
  // wait for a rename that is under way.
  pthread_sigmask(SIG_BLOCK, &fatal, nullptr);
  std::thread([fatal] {
    int number = 0;
    if (sigwait(&fatal, &number) != 0) return;
    RemoveDraftsBeforeExit();
    pthread_sigmask(SIG_UNBLOCK, &fatal, nullptr);
    std::raise(number);
    // Reached only as a container's PID 1, for which the kernel ignores a signal that has no
    // handler.
    std::_Exit(128 + number);
  }).detach();
}

}  // namespace halfpipe::cli
