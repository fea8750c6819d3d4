// Who the server is, and which clients' certificates it trusts.
#pragma once

#include <grpcpp/security/server_credentials.h>

#include <memory>

#include "proto/tls_files.h"

namespace halfpipe {

// Each new connection gets what `files` hold then. With authorities among them, its client needs a
// certificate.
std::shared_ptr<grpc::ServerCredentials> TlsCredentials(std::shared_ptr<TlsReloader> files);

}  // namespace halfpipe
