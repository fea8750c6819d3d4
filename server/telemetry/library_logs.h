// gRPC and Protocol Buffers write to standard error by themselves, from threads that must not wait.
#pragma once

namespace halfpipe {

// Sends their lines through Log(). Call it once, after StartLog().
void AdoptLibraryLogs();

}  // namespace halfpipe
