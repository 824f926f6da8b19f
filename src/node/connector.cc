#include "node/connector.h"

#include "base/log.h"
#include "base/try.h"

namespace plait {

Result<std::string> Connector::Listen(std::string_view address) {
  PLAIT_TRY(std::unique_ptr<Listener> listener, platform_.network.Listen(address));
  return listeners_.emplace_back(std::move(listener))->address();
}

void Connector::Open(Handshake::Terms terms, OnConnection accept, int peers) {
  most_unproven_ = 256 + 2 * static_cast<std::size_t>(peers);
  terms_ = std::move(terms);
  accept_ = std::move(accept);
  for (const auto& listener : listeners_)
    listener->Accept([this](std::unique_ptr<Socket> socket) { Admit(std::move(socket)); });
}

void Connector::Admit(std::unique_ptr<Socket> socket) {
  // Connections that say nothing must not use up the descriptors. The oldest goes first, since a
  // real peer needs only two round trips.
  const std::string remote = socket->remote();
  if (accepting_.size() == most_unproven_) {
    accepting_.erase(accepting_.begin());
    NoteStranger("an earlier caller", "too many have not finished their handshake");
  }
  Handshake::Terms terms = terms_;
  terms.timeout = std::min<Duration>(terms.timeout, std::chrono::seconds(10));
  const std::uint64_t id = ++last_handshake_;
  accepting_[id] = std::make_unique<Handshake>(
      platform_.scheduler, platform_.random, std::move(terms), std::move(socket), std::nullopt,
      [this, id, remote](Result<Connection> connection) {
        accepting_.erase(id);
        if (connection.ok()) return accept_(*std::move(connection));
        // A rank that leaves drops the calls that it was making, which is no news.
        const Code code = connection.status().code();
        const bool refused = code == Code::kMismatch || code == Code::kDeadlineExceeded;
        if (refused) return NoteStranger(remote, connection.status().message());
        Log(LogLevel::kDebug, "lost a caller from {}: {}", remote, connection.status().message());
      });
}

void Connector::NoteStranger(std::string_view address, std::string_view why) {
  const TimePoint now = platform_.scheduler.Now();
  if (now < quiet_until_) return;
  quiet_until_ = now + std::chrono::seconds(10);
  Log(LogLevel::kWarning, "dropped a connection from {}: {}", address, why);
}

void Connector::DialOn(Handshake::Terms terms, std::string_view address, Introduction introduction,
                       Handshake::Done done, GoOn go_on) {
  const auto dialing = dialing_.emplace(dialing_.end(), platform_.scheduler);
  dialing->terms = std::move(terms);
  dialing->address = address;
  dialing->introduction = introduction;
  dialing->done = std::move(done);
  dialing->go_on = std::move(go_on);
  Attempt(dialing);
}

// A connector that lives hangs up too, on a caller that is slow or lost in a crowd.
void Connector::Attempt(std::list<Dialing>::iterator dialing) {
  const auto settle = [this, dialing](Result<Connection> connection) {
    constexpr int kMostHangUps = 3;
    constexpr Duration kAfterHangUp = std::chrono::milliseconds(5);
    constexpr Duration kAfterSetback = std::chrono::milliseconds(250);
    dialing->handshake.reset();
    const Code code = connection.status().code();
    const bool setback = code == Code::kUnavailable || code == Code::kResourceExhausted;
    if (setback ? dialing->go_on && ++dialing->setbacks * kAfterSetback < dialing->terms.timeout &&
                      dialing->go_on(connection.status())
                : code == Code::kPeerFailed && ++dialing->hang_ups < kMostHangUps) {
      return dialing->pause.Start(setback ? kAfterSetback : kAfterHangUp,
                                  [this, dialing] { Attempt(dialing); });
    }
    const Handshake::Done done = std::move(dialing->done);
    dialing_.erase(dialing);
    done(std::move(connection));
  };
  Result<std::unique_ptr<Socket>> socket = platform_.network.Connect(dialing->address);
  if (!socket.ok()) return settle(socket.status());
  dialing->handshake =
      std::make_unique<Handshake>(platform_.scheduler, platform_.random, dialing->terms,
                                  *std::move(socket), dialing->introduction, settle);
}

}  // namespace plait
