// How the command-line client ends on a signal.
#pragma once

namespace halfpipe::cli {

// From now on SIGINT, SIGTERM, SIGHUP and SIGQUIT remove any half-written --out file, and then end
// the process as they otherwise would. Call it before any other thread starts.
void CleanUpOnSignals();

}  // namespace halfpipe::cli
