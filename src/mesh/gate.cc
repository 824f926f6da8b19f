#include "mesh/gate.h"

#include "base/log.h"

namespace plait {

Result<std::string> Gate::Listen(std::string_view address) {
  Result<std::unique_ptr<Listener>> listener = platform_.network.Listen(
      address, [this](std::unique_ptr<Socket> socket) { Admit(std::move(socket)); });
  if (!listener.ok()) return listener.status();
  return listeners_.emplace_back(*std::move(listener))->address();
}

void Gate::Open(Handshake::Terms terms, OnAccept accept) {
  terms_ = std::move(terms);
  accept_ = std::move(accept);
}

void Gate::Admit(std::unique_ptr<Socket> socket) {
  // Connections that say nothing must not use up the descriptors. The oldest goes first, since a
  // real peer needs only two round trips.
  constexpr std::size_t kMostUnproven = 256;
  const std::string remote = socket->remote();
  if (accepting_.size() == kMostUnproven) {
    accepting_.erase(accepting_.begin());
    NoteStranger("an earlier caller", "too many have not finished their handshake");
  }
  const std::uint64_t id = ++last_handshake_;
  accepting_[id] = std::make_unique<Handshake>(
      platform_.scheduler, platform_.random, terms_, std::move(socket), std::nullopt,
      [this, id, remote](Result<Connection> connection) {
        accepting_.erase(id);
        if (connection.ok()) return accept_(*std::move(connection));
        // A rank that leaves drops the calls that it was making, which is no news.
        const bool refused = connection.status().code() != Code::kUnavailable;
        if (refused) return NoteStranger(remote, connection.status().message());
        Log(LogLevel::kDebug, "lost a caller from {}: {}", remote, connection.status().message());
      });
}

void Gate::NoteStranger(std::string_view address, std::string_view why) {
  const TimePoint now = platform_.scheduler.Now();
  if (now < quiet_until_) return;
  quiet_until_ = now + std::chrono::seconds(10);
  Log(LogLevel::kWarning, "dropped a connection from {}: {}", address, why);
}

void Gate::Dial(std::string_view address, Introduction introduction, Handshake::Done done) {
  Result<std::unique_ptr<Socket>> socket = platform_.network.Connect(address);
  if (!socket.ok()) return done(socket.status());
  const std::uint64_t id = ++last_handshake_;
  dialing_[id] = std::make_unique<Handshake>(
      platform_.scheduler, platform_.random, terms_, *std::move(socket), introduction,
      [this, id, done = std::move(done)](Result<Connection> connection) {
        dialing_.erase(id);
        done(std::move(connection));
      });
}

}  // namespace plait
