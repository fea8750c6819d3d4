// This uses gRPC's C API, which asks a callback for the certificate at each handshake. The C++ API
// renews certificates only through its own file watcher, which would also load a broken file.
#include "server/net/tls_credentials.h"

#include <grpc/grpc.h>
#include <grpc/grpc_security.h>

#include <string>
#include <utility>

#include "kernels/base/mutex.h"

#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif

namespace halfpipe {
namespace {

class CertificateFetcher {
 public:
  explicit CertificateFetcher(std::shared_ptr<TlsReloader> files) : files_(std::move(files)) {}

  // The result must not be used once this is gone.
  grpc_server_credentials* NewCredentials() {
    const auto client_certificate =
        files_->Current()->ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                      : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY;
    const auto fetch = [](void* self, grpc_ssl_server_certificate_config** config) {
      return static_cast<CertificateFetcher*>(self)->Fetch(config);
    };
    return grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(client_certificate, fetch,
                                                                        this));
  }

 private:
  grpc_ssl_certificate_config_reload_status Fetch(grpc_ssl_server_certificate_config** config) {
    const MutexLock lock(mutex_);
    const std::shared_ptr<const TlsPem> pem = files_->Current();
    if (std::exchange(in_use_, pem) == pem) return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const grpc_ssl_pem_key_cert_pair identity{pem->key.c_str(), pem->certificate.c_str()};
    // gRPC aborts without a CA bundle, even if it asks no client for a certificate, so the server's
    // own certificate stands in.
    const std::string& authorities = pem->ca.empty() ? pem->certificate : pem->ca;
    *config = grpc_ssl_server_certificate_config_create(authorities.c_str(), &identity, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const std::shared_ptr<TlsReloader> files_;
  Mutex mutex_;
  std::shared_ptr<const TlsPem> in_use_ ABSL_GUARDED_BY(mutex_);
};

// In the gRPC releases that have <grpc/credentials.h>, ServerCredentials owns the C credentials.
#if __has_include(<grpc/credentials.h>)
class FetchedCredentials final : private CertificateFetcher, public grpc::ServerCredentials {
 public:
  explicit FetchedCredentials(std::shared_ptr<TlsReloader> files)
      : CertificateFetcher(std::move(files)), ServerCredentials(NewCredentials()) {}
};
#else
class FetchedCredentials final : private CertificateFetcher, public grpc::ServerCredentials {
 public:
  using CertificateFetcher::CertificateFetcher;

  // Never called: the server checks tokens itself.
  void SetAuthMetadataProcessor(const std::shared_ptr<grpc::AuthMetadataProcessor>&) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    grpc_server_credentials* const credentials = NewCredentials();
    const int port = grpc_server_add_http2_port(server, address.c_str(), credentials);
    grpc_server_credentials_release(credentials);
    return port;
  }
};
#endif

}  // namespace

std::shared_ptr<grpc::ServerCredentials> TlsCredentials(std::shared_ptr<TlsReloader> files) {
  return std::make_shared<FetchedCredentials>(std::move(files));
}

}  // namespace halfpipe
