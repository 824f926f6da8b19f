#include "node/handshake.h"

#include <fmt/core.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include "base/try.h"
#include "base/wire.h"

namespace plait {
namespace {

constexpr std::size_t kNonceBytes = 16;
constexpr std::size_t kHelloBytes = 37;
constexpr std::size_t kChallengeBytes = 28;
constexpr std::size_t kProofBytes = 32;
constexpr int kTimeoutSlices = 4;

}  // namespace

Handshake::Handshake(Scheduler& scheduler, Random& random, Terms terms,
                     std::unique_ptr<Socket> socket, std::optional<Introduction> introduction,
                     Done done)
    : scheduler_(scheduler),
      terms_(std::move(terms)),
      socket_(std::move(socket)),
      dialer_(introduction.has_value()),
      introduction_(introduction.value_or(Introduction())),
      done_(std::move(done)),
      timer_(scheduler) {
  if (terms_.tls && socket_->remote().starts_with("tcp:")) {
    preface_due_ = terms_.prefaced;
    if (!preface_due_) socket_ = terms_.tls->Wrap(scheduler, std::move(socket_), dialer_);
  }
  WireWriter greeting;
  greeting.PutRaw(kHandshakeMagic).Put(terms_.version);
  if (dialer_) greeting.Put(introduction_.purpose).Put(introduction_.from).Put(introduction_.to);
  greeting.PutRaw(random.Bytes(kNonceBytes));
  (dialer_ ? hello_ : challenge_) = greeting.bytes();
  unsent_ = hello_;
  socket_->Watch(dialer_, [this] { Pump(); });
  AwaitTimeout(kTimeoutSlices);
}

// In slices, so that a process that was suspended loses only one of them.
void Handshake::AwaitTimeout(int slices) {
  if (slices == 0) {
    return Finish({Code::kDeadlineExceeded, fmt::format("the handshake was not finished in {:g} s",
                                                        Seconds(terms_.timeout))});
  }
  timer_.Start(terms_.timeout / kTimeoutSlices, [this, slices] { AwaitTimeout(slices - 1); });
}

void Handshake::Pump() {
  const Result<bool> finished = Advance();
  if (!finished.ok() || *finished) return Finish(refusal_.ok() ? finished.status() : refusal_);
  socket_->Watch(!unsent_.empty(), [this] { Pump(); });
}

Result<bool> Handshake::PassPreface() {
  char byte = kHandshakeMagic[0];
  const iovec part = Part(&byte, 1);
  PLAIT_TRY(const std::size_t passed,
            dialer_ ? socket_->Write({&part, 1}) : socket_->Read({&part, 1}));
  if (passed == 0) return false;
  preface_due_ = false;
  socket_->Unwatch();
  socket_ = terms_.tls->Wrap(scheduler_, std::move(socket_), dialer_);
  return true;
}

Result<bool> Handshake::Advance() {
  if (preface_due_) {
    if (Result<bool> passed = PassPreface(); !passed.ok() || !*passed) return passed;
  }
  while (true) {
    if (!unsent_.empty()) {
      const iovec part = Part(unsent_.data(), unsent_.size());
      const Result<std::size_t> written = socket_->Write({&part, 1});
      if (!written.ok()) return written.status();
      unsent_.erase(0, *written);
      if (!unsent_.empty()) return false;
    }
    if (messages_received_ == 2 || !refusal_.ok()) return true;

    const std::size_t greeting_bytes = dialer_ ? kChallengeBytes : kHelloBytes;
    const std::size_t wanted = messages_received_ == 0 ? greeting_bytes : kProofBytes;
    char buffer[kHelloBytes];
    const iovec part = Part(buffer, wanted - received_.size());
    const Result<std::size_t> read = socket_->Read({&part, 1});
    if (!read.ok()) return read.status();
    received_.append(buffer, *read);
    if (messages_received_ == 0 &&
        !received_.starts_with(kHandshakeMagic.substr(0, received_.size()))) {
      if (!received_.starts_with("\x15\x03") && !received_.starts_with("\x16\x03")) {
        return Status(Code::kMismatch, "the other side does not speak Plait's protocol");
      }
      refusal_ = {Code::kMismatch,
                  "the other side uses TLS: set PLAIT_TLS_CA and the rest on all or on none"};
      unsent_ = kHandshakeMagic;  // For it to see that.
      continue;
    }
    if (received_.size() < wanted) return false;
    refusal_ = messages_received_++ == 0 ? TakeGreeting() : TakeProof();
    received_.clear();
  }
}

Status Handshake::TakeGreeting() {
  (dialer_ ? challenge_ : hello_) = received_;
  WireReader reader(received_);
  reader.GetRaw(kHandshakeMagic.size());
  const auto version = reader.Get<std::uint32_t>();
  if (!dialer_) {
    introduction_ = {reader.Get<Purpose>(), reader.Get<int>(), reader.Get<int>()};
    unsent_ = challenge_;
  }
  if (version != terms_.version) {
    return {Code::kMismatch,
            fmt::format("the other side speaks protocol version {} and this one {}: install the "
                        "same Plait release everywhere",
                        version, terms_.version)};
  }
  if (dialer_) unsent_ = Proof("dialer");
  return {};
}

Status Handshake::TakeProof() {
  const std::string expected = Proof(dialer_ ? "acceptor" : "dialer");
  const bool proven = expected.size() == kProofBytes &&
                      CRYPTO_memcmp(expected.data(), received_.data(), kProofBytes) == 0;
  if (!dialer_) unsent_ = proven ? Proof("acceptor") : std::string(kProofBytes, '\0');
  if (proven) return {};
  return {Code::kMismatch,
          "the two sides have different secrets: PLAIT_TOKEN differs, or they belong to different "
          "jobs"};
}

std::string Handshake::Proof(std::string_view role) const {
  const std::string text = fmt::format("{}{}{}", role, hello_, challenge_);
  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned size = 0;
  const bool open =
      introduction_.purpose == Purpose::kStatus && socket_->remote().starts_with("unix:");
  HMAC(EVP_sha256(), terms_.secret.data(), open ? 0 : static_cast<int>(terms_.secret.size()),
       reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest, &size);
  return {reinterpret_cast<const char*>(digest), size};
}

void Handshake::Finish(const Status& status) {
  timer_.Stop();
  socket_->Unwatch();
  const Done done = std::move(done_);
  if (!status.ok()) return done(status);
  done(Connection{std::move(socket_), introduction_});
}

}  // namespace plait
