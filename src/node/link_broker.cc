#include "node/link_broker.h"

#include "base/try.h"
#include "base/wording.h"
#include "transport/stream_link.h"

namespace plait {

void LinkBroker::Dial(Id id, Route route) {
  // An address that is silent must not use up the others' time.
  const Duration whole = route.terms.timeout;
  const Duration brief = std::min<Duration>(std::chrono::seconds(2), whole / 4);
  Opening& opening = openings_[id];
  for (const std::string& address : route.addresses)
    opening.tries.emplace_back(address, route.addresses.size() == 1 ? whole : brief);
  opening.route = std::move(route);
  TryNext(id);
}

void LinkBroker::TryNext(Id id) {
  const Opening& opening = openings_.at(id);
  const auto& [address, timeout] = opening.tries.front();
  Handshake::Terms terms = opening.route.terms;
  terms.timeout = timeout;
  const auto done = [this, id](Result<Connection> connection) {
    if (!openings_.contains(id)) return;
    connection.ok() ? Take(id, *std::move(connection)) : OnFailedTry(id, connection.status());
  };
  const auto go_on = [this, id, patient = opening.route.outlasts_outages](const Status& why) {
    if (!patient || !openings_.contains(id) || why.code() != Code::kUnavailable) return false;
    options_.on_setback(id, why);
    return true;
  };
  connector_.DialOn(std::move(terms), address, opening.route.introduction, done, go_on);
}

void LinkBroker::OnFailedTry(Id id, const Status& why) {
  Opening& opening = openings_.at(id);
  const auto [address, timeout] = opening.tries.front();
  opening.tries.pop_front();
  if (why.code() == Code::kPeerFailed && !opening.route.if_refused.empty()) {
    opening.route.addresses = std::exchange(opening.route.if_refused, {});
    return Dial(id, opening.route);
  }
  const std::string_view earlier = opening.failure.message();
  opening.failure =
      why.WithContext(earlier.empty() ? address : fmt::format("{}, and {}", earlier, address));
  if (why.code() == Code::kDeadlineExceeded && timeout < opening.route.terms.timeout)
    opening.tries.emplace_back(address, opening.route.terms.timeout);
  if (opening.tries.empty()) return Settle(id, opening.failure);
  options_.on_setback(id, opening.failure);
  TryNext(id);
}

void LinkBroker::Take(Id id, Connection connection) {
  const Socket* socket = connection.socket.get();
  if (socket->remote().starts_with("unix:")) {
    if (Status begun = ShareMemory(id, std::move(connection.socket)); !begun.ok())
      Settle(id, begun);
  } else if (connection.introduction.purpose == Purpose::kLink) {
    Settle(id, MakeStreamLink(std::move(connection.socket)), socket);
  } else if (connector_.terms().tls) {
    Settle(id, Invalid("links over UCX cannot be encrypted"));
  } else {
    Settle(id, MakeUcxLink(std::move(connection.socket), options_.ucx_ports));
  }
}

Status LinkBroker::ShareMemory(Id id, std::unique_ptr<Socket> socket) {
  PLAIT_TRY(const auto arena, arena_ ? Result(arena_) : shm::Arena::Create());
  if (options_.one_arena) arena_ = arena;
  const auto done = [this, id](Result<std::unique_ptr<Link>> link) { Settle(id, std::move(link)); };
  PLAIT_TRY(openings_[id].memory, shm::Opening::Start(scheduler_, arena, std::move(socket), done));
  return {};
}

void LinkBroker::Settle(Id id, Result<std::unique_ptr<Link>> link, const Socket* stream) {
  openings_.erase(id);
  options_.on_settled(id, std::move(link), stream);
}

}  // namespace plait
