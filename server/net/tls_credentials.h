// The server's TLS credentials, which follow the PEM files as they are renewed.
#pragma once

#include <grpcpp/security/server_credentials.h>

#include <memory>

#include "proto/tls_files.h"

namespace halfpipe {

// Each handshake uses the current contents of `files`. If they include a CA bundle, the client must
// present a certificate.
std::shared_ptr<grpc::ServerCredentials> TlsCredentials(std::shared_ptr<TlsReloader> files);

}  // namespace halfpipe
