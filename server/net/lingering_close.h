// A lingering close, which keeps a drain from truncating replies.
//
// After GOAWAY, gRPC closes a connection as soon as its last reply is in the kernel's send buffer.
// The client is still reading then, and sends HTTP/2 window updates. TCP answers those with a
// reset, which discards the rest of the reply. gRPC has no hook for this, so lingering_close.cc
// interposes libc's shutdown().
#pragma once

namespace halfpipe {

// From now on, a socket that gRPC closes stays open for reading until its client closes it too.
void StartLingering();
// From now on, sockets close at once again.
void StopLingering();
// Waits a few seconds at most for clients to close the lingering sockets, and then closes the rest.
void CloseLingeringSockets();

}  // namespace halfpipe
