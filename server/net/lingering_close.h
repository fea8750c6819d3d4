// Keeps a drain from losing the ends of replies.
//
// After GOAWAY, gRPC closes a connection as soon as its last reply is in the kernel's buffer. The
// client is still reading then, and sends window updates. TCP answers those with a reset, which
// loses the rest of the reply. gRPC has no hook there, so this file replaces libc's shutdown().
#pragma once

namespace halfpipe {

// From now on, a socket that gRPC closes stays open for reading until its client closes it too.
void StartLingering();
// Later ones close at once again.
void StopLingering();
// Waits for those clients, for a few seconds at most.
void CloseLingeringSockets();

}  // namespace halfpipe
