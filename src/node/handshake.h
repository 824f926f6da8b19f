// The start of every connection: a version, then a challenge on the job's secret in each direction.
//
//   dialer    hello      magic (8) version (4) purpose (1) from (4) to (4) nonce (16)
//   acceptor  challenge  magic (8) version (4) nonce (16)
//   dialer    proof      HMAC-SHA256(secret, "dialer" hello challenge)
//   acceptor  proof      HMAC-SHA256(secret, "acceptor" hello challenge), or zeros to refuse
//
// The dialer proves first, so a stranger learns nothing that depends on the secret. Nothing past
// the proof is read, and nothing is allocated on the word of the other side.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/clock.h"
#include "base/random.h"
#include "transport/tls/tls.h"

namespace plait {

inline constexpr std::uint32_t kProtocolVersion = 7;
inline constexpr std::string_view kHandshakeMagic = "plait\r\n\x1a";

enum class Purpose : std::uint8_t {
  kOverlay,
  kLink,
  kKnock,  // Asks the acceptor to dial a link, which is always the lower rank's job.
  kStore,
  kStatus,  // Needs no secret on a Unix socket, which has checked that the user is the same.
  kUcxLink,
  kDrain,  // Asks the acceptor to read its links, since a send has no room in one.
  kJoin,   // A newcomer asks a member to be admitted.
};

// Among ranks these are ranks. Among workers they are the halves of the dialer's incarnation.
struct Introduction {
  Purpose purpose = Purpose::kOverlay;
  int from = 0;
  int to = 0;
};

struct Connection {
  std::unique_ptr<Socket> socket;
  Introduction introduction;
};

// Lives on the socket's scheduler. Destroying it drops the connection.
class Handshake {
 public:
  struct Terms {
    std::string secret;
    Duration timeout;
    std::uint32_t version = kProtocolVersion;
    std::shared_ptr<const Tls> tls;  // If it is set, all of a TCP connection goes inside TLS.
    bool prefaced = false;           // For a SharedPort: the magic's first byte goes before TLS.
  };

  // Runs later, and may destroy the handshake. The error is kMismatch where trying again cannot
  // help: for another protocol, version or secret. It is kDeadlineExceeded after the timeout.
  using Done = std::function<void(Result<Connection>)>;

  // The side with an introduction is the dialer.
  Handshake(Scheduler& scheduler, Random& random, Terms terms, std::unique_ptr<Socket> socket,
            std::optional<Introduction> introduction, Done done);

 private:
  void AwaitTimeout(int slices);
  void Pump();
  Result<bool> PassPreface();
  Result<bool> Advance();
  Status TakeGreeting();
  Status TakeProof();
  std::string Proof(std::string_view role) const;
  void Finish(const Status& status);

  Scheduler& scheduler_;
  const Terms terms_;
  std::unique_ptr<Socket> socket_;
  const bool dialer_;
  Introduction introduction_;
  Done done_;
  Timer timer_;

  std::string hello_;
  std::string challenge_;
  std::string unsent_;
  std::string received_;
  bool preface_due_ = false;
  int messages_received_ = 0;
  Status refusal_;  // Reported once the other side has been told.
};

}  // namespace plait
