#include "remote/grpc/credentials.h"

#include <grpcpp/security/tls_credentials_options.h>

#include "base/log.h"

namespace plait::rpc {
namespace {

namespace secure = grpc::experimental;

// It stands in for gRPC's own check, which wants a host's name, and does not say whom it refuses.
class Verifier final : public secure::ExternalCertificateVerifier {
 public:
  Verifier(std::shared_ptr<const Tls> tls, bool logs) : tls_(std::move(tls)), logs_(logs) {}

  bool Verify(secure::TlsCustomVerificationCheckRequest* request,
              std::function<void(grpc::Status)> /*later*/, grpc::Status* verdict) override {
    const auto text = [](const grpc::string_ref& it) { return std::string(it.begin(), it.end()); };
    // On a server the chain lacks the peer's own certificate.
    const Status status =
        tls_->Verify(text(request->peer_cert()) + text(request->peer_cert_full_chain()));
    if (status.ok()) return true;
    *verdict = {grpc::UNAUTHENTICATED, std::string(status.message())};
    const TimePoint now = SystemClock().Now();
    if (logs_ && now >= quiet_until_.load(std::memory_order_relaxed)) {
      quiet_until_.store(now + std::chrono::seconds(10), std::memory_order_relaxed);
      Log(LogLevel::kWarning, "dropped a client: {}", status.message());
    }
    return true;
  }
  void Cancel(secure::TlsCustomVerificationCheckRequest* /*request*/) override {}

 private:
  const std::shared_ptr<const Tls> tls_;
  const bool logs_;
  std::atomic<TimePoint> quiet_until_{};  // Publishes nothing.
};

std::shared_ptr<secure::CertificateProviderInterface> Provider(const Tls& tls) {
  const Tls::Files& pem = tls.pem();
  return std::make_shared<secure::StaticDataCertificateProvider>(
      pem.authority, std::vector<secure::IdentityKeyCertPair>{{pem.key, pem.certificate}});
}

void Configure(secure::TlsCredentialsOptions& options, const std::shared_ptr<const Tls>& tls,
               bool logs) {
  options.watch_root_certs();
  options.watch_identity_key_cert_pairs();
  options.set_certificate_verifier(Verifier::Create<Verifier>(tls, logs));
}

}  // namespace

std::shared_ptr<grpc::ChannelCredentials> ClientCredentials(const std::shared_ptr<const Tls>& tls) {
  if (!tls) return grpc::InsecureChannelCredentials();
  secure::TlsChannelCredentialsOptions options;
  options.set_certificate_provider(Provider(*tls));
  Configure(options, tls, false);
  options.set_verify_server_certs(false);
  options.set_check_call_host(false);
  return secure::TlsCredentials(options);
}

std::shared_ptr<grpc::ServerCredentials> WorkerCredentials(const std::shared_ptr<const Tls>& tls) {
  if (!tls) return grpc::InsecureServerCredentials();
  secure::TlsServerCredentialsOptions options(Provider(*tls));
  Configure(options, tls, true);
  options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_BUT_DONT_VERIFY);
  return secure::TlsServerCredentials(options);
}

}  // namespace plait::rpc
