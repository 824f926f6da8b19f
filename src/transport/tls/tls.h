// Mutual TLS 1.3 among holders of certificates from one authority.
//
// Host names are not checked: a job learns its members' addresses only as it starts, so what counts
// is that the authority has signed the other side.
#pragma once

#include <memory>
#include <string>

#include "base/clock.h"
#include "transport/network.h"

struct ssl_ctx_st;

namespace plait {

// Immutable, and thread-safe.
class Tls {
 public:
  // Each is PEM: the name of a file for Load, and its text for `pem`.
  struct Files {
    std::string authority;
    std::string certificate;
    std::string key;
  };

  // It refuses what every peer would: a certificate that the authority does not vouch for now.
  static Result<std::shared_ptr<const Tls>> Load(const Files& files);

  // `chain` is PEM, with the peer's own certificate first. An error names that.
  Status Verify(std::string_view chain) const;
  const Files& pem() const { return pem_; }

  // The handshake happens within the first reads and writes. Its failure is kMismatch.
  std::unique_ptr<Socket> Wrap(Scheduler& scheduler, std::unique_ptr<Socket> socket,
                               bool dialer) const;

 private:
  Files pem_;
  std::shared_ptr<ssl_ctx_st> context_;
};

}  // namespace plait
