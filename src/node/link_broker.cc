#include "node/link_broker.h"

#include "base/log.h"

namespace plait {

LinkBroker::LinkBroker(Scheduler& scheduler, Connector& connector, const Roster& roster, int rank,
                       std::shared_ptr<LocalHub> hub, PortRange ports, OnNodeEvent emit)
    : scheduler_(scheduler),
      connector_(connector),
      roster_(roster),
      rank_(rank),
      hub_(std::move(hub)),
      ports_(ports),
      emit_(std::move(emit)),
      begun_(roster.size()) {}

LinkBroker::~LinkBroker() {
  if (hub_) hub_->Leave(rank_);
}

void LinkBroker::Request(int peer) {
  if (begun_[peer]) return;
  if (roster_.KindBetween(rank_, peer) == LinkKind::kInProcess) {
    begun_[peer] = true;
    return Settle(peer, hub_->Take(rank_, peer));
  }
  const std::string& address = roster_.AddressOf(peer, rank_);
  const auto outage = [this, peer](const Status& why) {
    if (pending_.contains(peer)) pending_[peer] = why.message();
    return why.code() == Code::kUnavailable;
  };
  pending_.emplace(peer, "it does not answer");
  if (rank_ > peer) {
    // Any other failure means that the peer is dead, which the overlay reports, or out of reach.
    const auto knocked = [this, peer](const Result<Connection>& knock) {
      if (knock.status().code() != Code::kResourceExhausted || begun_[peer]) return;
      begun_[peer] = true;
      Settle(peer, knock.status());
    };
    return connector_.Dial(address, {Purpose::kKnock, rank_, peer}, knocked, outage);
  }
  begun_[peer] = true;
  connector_.Dial(
      address, {Purpose::kLink, rank_, peer},
      [this, peer, &address](Result<Connection> connection) {
        if (connection.ok()) return Upgrade(peer, std::move(connection->socket));
        Settle(peer, connection.status().WithContext(address));
      },
      outage);
}

void LinkBroker::AskToDrain(int peer) {
  if (!asked_to_drain_.insert(peer).second) return;
  connector_.Dial(roster_.AddressOf(peer, rank_), {Purpose::kDrain, rank_, peer},
                  [this, peer](const Result<Connection>&) { asked_to_drain_.erase(peer); });
}

void LinkBroker::Accept(Connection connection) {
  const int peer = connection.introduction.from;
  if (connection.introduction.purpose == Purpose::kDrain) {
    emit_(DrainRequest());
  } else if (connection.introduction.purpose == Purpose::kKnock) {
    if (rank_ < peer) Request(peer);
  } else if (!begun_[peer]) {
    begun_[peer] = true;
    Upgrade(peer, std::move(connection.socket));
  }
}

void LinkBroker::OnDeparture(int peer) {
  if (peer == rank_ || begun_[peer]) return;
  if (roster_.KindBetween(rank_, peer) == LinkKind::kInProcess) return;  // The hub knows.
  begun_[peer] = true;
  Settle(peer, Status(Code::kUnavailable, "the other side is gone"));
}

void LinkBroker::Upgrade(int peer, std::unique_ptr<Socket> socket) {
  const bool ucx = roster_.members[rank_].ucx || roster_.members[peer].ucx;
  const Medium medium = roster_.KindBetween(rank_, peer) != LinkKind::kTcp ? Medium::kSharedMemory
                        : ucx                                              ? Medium::kUcx
                                                                           : Medium::kSocket;
  if (medium == Medium::kSocket) sockets_[peer] = socket.get();
  const auto settle = [this, peer](Result<std::unique_ptr<Link>> link) {
    openings_.erase(peer);
    Settle(peer, std::move(link));
  };
  if (auto opening = OpenLink(scheduler_, std::move(socket), medium, ports_, arena_, settle))
    openings_[peer] = std::move(opening);
}

void LinkBroker::Settle(int peer, Result<std::unique_ptr<Link>> link) {
  if (link.ok()) Log(LogLevel::kDebug, "rank {}: {} link to rank {}", rank_, (*link)->kind(), peer);
  pending_.erase(peer);
  emit_(LinkEvent{peer, std::move(link)});
}

}  // namespace plait
