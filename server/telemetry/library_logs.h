// By default gRPC and Protocol Buffers write straight to standard error, which can block gRPC's
// threads.
#pragma once

namespace halfpipe {

// Sends their lines through Log(). Call it once, after StartLog().
void AdoptLibraryLogs();

}  // namespace halfpipe
