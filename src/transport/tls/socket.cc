// TLS over another socket. OpenSSL works on memory, so that all input and output is that socket's.

#include <fmt/core.h>
#include <openssl/err.h>

#include <optional>

#include "base/try.h"
#include "transport/tls/openssl.h"
#include "transport/tls/tls.h"

namespace plait {
namespace {

constexpr std::size_t kMostAtOnce = 128 << 10;
constexpr std::size_t kBufferBytes = kMostAtOnce + (4 << 10);  // With what the records add.

class TlsSocket final : public Socket {
 public:
  TlsSocket(Scheduler& scheduler, SSL_CTX* context, std::unique_ptr<Socket> inner, bool dialer)
      : scheduler_(scheduler), inner_(std::move(inner)), ssl_(SSL_new(context)) {
    BIO* outside = nullptr;
    const bool paired = BIO_new_bio_pair(&inside_, kBufferBytes, &outside, kBufferBytes) == 1;
    outside_.reset(outside);
    if (paired && ssl_) SSL_set_bio(ssl_.get(), inside_, inside_);
    if (paired && !ssl_) BIO_free(inside_);
    if (!paired || !ssl_) throw std::bad_alloc();
    SSL_set_app_data(ssl_.get(), this);
    SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NoteRefusal);
    dialer ? SSL_set_connect_state(ssl_.get()) : SSL_set_accept_state(ssl_.get());
    if (dialer) Note(SSL_do_handshake(ssl_.get()));
  }

  Result<std::size_t> Read(std::span<const iovec> parts) override {
    holds_more_ = false;
    PLAIT_TRY(const bool established, Establish());
    if (!established) return std::size_t{0};
    std::size_t total = 0;
    for (const iovec& part : parts) {
      for (std::size_t filled = 0; filled < part.iov_len;) {
        std::size_t bytes = 0;
        ERR_clear_error();
        if (Note(SSL_read_ex(ssl_.get(), static_cast<char*>(part.iov_base) + filled,
                             part.iov_len - filled, &bytes))) {
          filled += bytes;
          total += bytes;
          continue;
        }
        // An error comes after all that came before it.
        const Result<bool> fetched = failure_.ok() ? Fetch() : failure_;
        if (!fetched.ok()) failure_ = fetched.status();
        if (!fetched.ok() && total == 0) return failure_;
        if (!fetched.ok() || !*fetched) return Finish(total, !fetched.ok());
      }
    }
    return Finish(total, SSL_has_pending(ssl_.get()) != 0 || BIO_ctrl_pending(inside_) > 0);
  }

  // While anything of a record is unsent, the last byte in it counts as unwritten. That keeps the
  // caller writing until the system has it all.
  Result<std::size_t> Write(std::span<const iovec> parts) override {
    PLAIT_TRY(const bool established, Establish());
    if (!established) return std::size_t{0};
    PLAIT_TRY(const bool flushed, Flush());
    if (!flushed) return std::size_t{0};
    if (std::exchange(owes_a_byte_, false)) return std::size_t{1};
    std::size_t total = 0;
    for (const iovec& part : parts) {
      const std::size_t size = std::min(part.iov_len, kMostAtOnce - total);
      std::size_t bytes = 0;
      ERR_clear_error();
      if (size > 0 && !Note(SSL_write_ex(ssl_.get(), part.iov_base, size, &bytes))) {
        return failure_.ok() ? Status(Code::kInternal, "TLS: the other side broke off") : failure_;
      }
      total += size;
    }
    PLAIT_TRY(const bool all, Flush());
    owes_a_byte_ = !all && total > 0;
    return total - (owes_a_byte_ ? 1 : 0);
  }

  void Watch(bool writable, std::function<void()> ready) override {
    // Until the handshake is through there is room to write, and nothing to do with it.
    inner_->Watch(established() ? writable : BIO_ctrl_pending(outside_.get()) > 0, ready);
    ready_ = std::move(ready);
    if (!reminder_) reminder_.emplace(scheduler_);
    Finish(0, holds_more_);
  }

  void Unwatch() override {
    inner_->Unwatch();
    reminder_.reset();
    ready_ = nullptr;
  }

  bool Arm(bool writable, pollfd& watch) override {
    return inner_->Arm(writable, watch) && !holds_more_;
  }
  std::size_t Unconfirmed() const override { return inner_->Unconfirmed(); }
  std::optional<std::uint64_t> Unanswered() const override { return inner_->Unanswered(); }
  std::string remote() const override { return inner_->remote(); }
  int fd() const override { return inner_->fd(); }

 private:
  static int NoteRefusal(int accepted, X509_STORE_CTX* check) {
    if (accepted != 0) return 1;
    const auto* ssl =
        static_cast<SSL*>(X509_STORE_CTX_get_ex_data(check, SSL_get_ex_data_X509_STORE_CTX_idx()));
    static_cast<TlsSocket*>(SSL_get_app_data(ssl))->failure_ = {Code::kMismatch,
                                                                openssl::DescribeRefusal(check)};
    return 0;
  }

  bool established() const { return SSL_is_init_finished(ssl_.get()) != 0; }

  // The system does not know of what has been read from it and not yet handed on.
  std::size_t Finish(std::size_t bytes, bool more) {
    holds_more_ = more;
    if (more && reminder_) reminder_->Start({}, [ready = ready_] { ready(); });
    return bytes;
  }

  // Returns whether the call succeeded. Unless it only wants input, a failure is for good.
  bool Note(int result) {
    if (result > 0) return true;
    if (SSL_get_error(ssl_.get(), result) == SSL_ERROR_WANT_READ) return false;
    const int reason = ERR_GET_REASON(ERR_peek_error());
    std::string why = openssl::TakeError();
    if (reason == SSL_R_WRONG_VERSION_NUMBER || reason == SSL_R_HTTP_REQUEST) {
      why = "the other side does not use TLS: set PLAIT_TLS_CA and the rest on all or on none";
      constexpr std::string_view kAlert("\x15\x03\x03\0\x02\x02\x46", 7);  // For it to see that.
      BIO_write(inside_, kAlert.data(), kAlert.size());
    } else if (reason >= SSL_AD_REASON_OFFSET) {
      why = fmt::format("the other side refuses this one's certificate, PLAIT_TLS_CERT ({})", why);
    }
    if (failure_.ok()) failure_ = {Code::kMismatch, "TLS: " + why};
    static_cast<void>(Flush());  // The alert.
    return false;
  }

  Result<bool> Establish() {
    if (established() && !finishing_) return true;
    while (failure_.ok()) {
      ERR_clear_error();
      const bool done = established() || Note(SSL_do_handshake(ssl_.get()));
      if (!failure_.ok()) break;
      PLAIT_TRY(const bool flushed, Flush());
      finishing_ = done && !flushed;
      if (done) return flushed;
      PLAIT_TRY(const bool fetched, Fetch());
      if (!fetched) return false;
    }
    return failure_;
  }

  // Returns whether anything came.
  Result<bool> Fetch() {
    char* room = nullptr;
    const int size = BIO_nwrite0(outside_.get(), &room);
    if (size <= 0) return true;
    const iovec part = Part(room, size);
    PLAIT_TRY(const std::size_t bytes, inner_->Read({&part, 1}));
    if (bytes > 0) BIO_nwrite(outside_.get(), &room, static_cast<int>(bytes));
    return bytes > 0;
  }

  // Returns whether nothing is left.
  Result<bool> Flush() {
    while (BIO_ctrl_pending(outside_.get()) > 0) {
      char* data = nullptr;
      const int size = BIO_nread0(outside_.get(), &data);
      const iovec part = Part(data, size);
      PLAIT_TRY(const std::size_t bytes, inner_->Write({&part, 1}));
      if (bytes > 0) BIO_nread(outside_.get(), &data, static_cast<int>(bytes));
      if (bytes < part.iov_len) return false;
    }
    return true;
  }

  Scheduler& scheduler_;
  const std::unique_ptr<Socket> inner_;
  const openssl::Owned<SSL, SSL_free> ssl_;
  // The ends of a pair, whose buffers the socket fills and empties in place. `ssl_` owns the first.
  BIO* inside_ = nullptr;
  openssl::Owned<BIO, BIO_free> outside_;
  bool finishing_ = false;  // The last message of the handshake has yet to leave.
  bool owes_a_byte_ = false;
  bool holds_more_ = false;
  Status failure_;
  std::function<void()> ready_;
  std::optional<Timer> reminder_;  // Only while it is watched, and so on the scheduler.
};

}  // namespace

std::unique_ptr<Socket> Tls::Wrap(Scheduler& scheduler, std::unique_ptr<Socket> socket,
                                  bool dialer) const {
  return std::make_unique<TlsSocket>(scheduler, context_.get(), std::move(socket), dialer);
}

}  // namespace plait
