#include "transport/tls/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <fstream>
#include <vector>

#include "base/fd.h"
#include "base/try.h"
#include "base/wording.h"
#include "transport/tls/openssl.h"

namespace plait {
namespace {

using openssl::Owned;
using Certificates = std::vector<Owned<X509, X509_free>>;

Owned<BIO, BIO_free> Reading(std::string_view text) {
  return Owned<BIO, BIO_free>(BIO_new_mem_buf(text.begin(), static_cast<int>(text.size())));
}

std::string Printed(const std::function<void(BIO*)>& print) {
  const Owned<BIO, BIO_free> out(BIO_new(BIO_s_mem()));
  print(out.get());
  char* text = nullptr;
  const auto size = static_cast<std::size_t>(BIO_get_mem_data(out.get(), &text));
  return {text, size};
}

Result<std::string> ReadPem(const char* variable, const std::string& path) {
  constexpr std::size_t kLongest = 1 << 20;
  std::ifstream file(path, std::ios::binary);
  if (!file)
    return Invalid("{}", SystemError(fmt::format("{}: cannot read {}", variable, path)).message());
  std::string text(kLongest, '\0');
  text.resize(file.read(text.data(), kLongest).gcount());
  return text;
}

Certificates ParseCertificates(std::string_view pem) {
  Certificates found;
  const auto in = Reading(pem);
  while (X509* next = PEM_read_bio_X509(in.get(), nullptr, nullptr, nullptr))
    found.emplace_back(next);
  ERR_clear_error();
  return found;
}

}  // namespace

std::string openssl::DescribeRefusal(X509_STORE_CTX* check) {
  const X509* certificate = X509_STORE_CTX_get_current_cert(check);
  const int error = X509_STORE_CTX_get_error(check);
  const X509* own = X509_STORE_CTX_get0_cert(check);
  const auto name = [](const X509_NAME* whose) {
    return Printed([&](BIO* out) { X509_NAME_print_ex(out, whose, 0, XN_FLAG_RFC2253); });
  };
  std::string text = fmt::format("the certificate \"{}\", issued by \"{}\", is refused: {}",
                                 name(X509_get_subject_name(own)), name(X509_get_issuer_name(own)),
                                 X509_verify_cert_error_string(error));
  if (error == X509_V_ERR_CERT_HAS_EXPIRED && certificate != nullptr) {
    text += " (" +
            Printed([&](BIO* out) { ASN1_TIME_print(out, X509_get0_notAfter(certificate)); }) + ")";
  }
  if (certificate != nullptr && certificate != own) {
    text += fmt::format(", at \"{}\"", name(X509_get_subject_name(certificate)));
  }
  return text;
}

std::string openssl::TakeError() {
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "unknown error";
}

Result<std::shared_ptr<const Tls>> Tls::Load(const Files& files) {
  auto tls = std::make_shared<Tls>();
  Files& pem = tls->pem_;
  PLAIT_TRY(pem.authority, ReadPem("PLAIT_TLS_CA", files.authority));
  PLAIT_TRY(pem.certificate, ReadPem("PLAIT_TLS_CERT", files.certificate));
  PLAIT_TRY(pem.key, ReadPem("PLAIT_TLS_KEY", files.key));
  const Certificates authorities = ParseCertificates(pem.authority);
  const Certificates chain = ParseCertificates(pem.certificate);
  if (authorities.empty())
    return Invalid("PLAIT_TLS_CA: {} has no PEM certificate", files.authority);
  if (chain.empty()) return Invalid("PLAIT_TLS_CERT: {} has no PEM certificate", files.certificate);
  // The empty passphrase keeps OpenSSL from asking the terminal for one.
  const Owned<EVP_PKEY, EVP_PKEY_free> key(
      PEM_read_bio_PrivateKey(Reading(pem.key).get(), nullptr, nullptr, const_cast<char*>("")));
  ERR_clear_error();
  if (!key) return Invalid("PLAIT_TLS_KEY: {} has no PEM key without a passphrase", files.key);

  tls->context_.reset(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX* context = tls->context_.get();
  if (context == nullptr) return Invalid("cannot set up TLS: {}", openssl::TakeError());
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256");
  SSL_CTX_set_num_tickets(context, 0);
  for (const auto& authority : authorities) {
    X509_STORE_add_cert(SSL_CTX_get_cert_store(context), authority.get());
  }
  bool usable = SSL_CTX_use_certificate(context, chain[0].get()) == 1;
  for (const auto& above : std::span(chain).subspan(1)) {
    usable = usable && SSL_CTX_add1_chain_cert(context, above.get()) == 1;
  }
  if (!usable) return Invalid("PLAIT_TLS_CERT: {}: {}", files.certificate, openssl::TakeError());
  if (SSL_CTX_use_PrivateKey(context, key.get()) != 1 || SSL_CTX_check_private_key(context) != 1) {
    ERR_clear_error();
    return Invalid("PLAIT_TLS_KEY: {} is not the key of {}", files.key, files.certificate);
  }
  if (const Status own = tls->Verify(pem.certificate); !own.ok()) {
    return Invalid("PLAIT_TLS_CERT: {}: {}", files.certificate, own.message());
  }
  return std::shared_ptr<const Tls>(std::move(tls));
}

Status Tls::Verify(std::string_view chain) const {
  const Certificates certificates = ParseCertificates(chain);
  if (certificates.empty()) return {Code::kMismatch, "the other side has shown no certificate"};
  const std::shared_ptr<STACK_OF(X509)> others(sk_X509_new_null(),
                                               [](auto* stack) { sk_X509_free(stack); });
  for (const auto& certificate : certificates) sk_X509_push(others.get(), certificate.get());
  // Any member both dials and accepts.
  for (const int purpose : {X509_PURPOSE_SSL_SERVER, X509_PURPOSE_SSL_CLIENT}) {
    const Owned<X509_STORE_CTX, X509_STORE_CTX_free> check(X509_STORE_CTX_new());
    if (!check || X509_STORE_CTX_init(check.get(), SSL_CTX_get_cert_store(context_.get()),
                                      certificates[0].get(), others.get()) != 1) {
      return {Code::kInternal, openssl::TakeError()};
    }
    X509_STORE_CTX_set_purpose(check.get(), purpose);
    if (X509_verify_cert(check.get()) != 1) {
      ERR_clear_error();
      return {Code::kMismatch, openssl::DescribeRefusal(check.get())};
    }
  }
  return {};
}

}  // namespace plait
