#include "membership/rank_links.h"

#include "base/log.h"

namespace plait {

RankLinks::RankLinks(Scheduler& scheduler, Connector& connector, const Overlay& overlay,
                     const Roster& roster, Options options)
    : connector_(connector),
      overlay_(overlay),
      roster_(roster),
      options_(std::move(options)),
      rank_(options_.rank),
      patience_(options_.peer_timeout - 2 * TickFor(options_.peer_timeout)),
      begun_(roster.size()),
      broker_(scheduler, connector,
              {options_.ports, true, std::bind_front(&RankLinks::Settle, this),
               [this](int peer, const Status& why) { pending_[peer] = why.message(); }}) {
  if (roster.size() == 1) return;
  watch_.emplace(scheduler, TickFor(options_.peer_timeout), patience_,
                 std::bind_front(&RankLinks::Survey, this),
                 std::bind_front(&RankLinks::OnStuck, this));
}

RankLinks::~RankLinks() {
  if (options_.hub) options_.hub->Leave(rank_);
}

void RankLinks::Request(int peer) {
  if (begun_[peer]) return;
  const LinkKind kind = roster_.KindBetween(rank_, peer);
  if (kind == LinkKind::kInProcess) return Settle(peer, options_.hub->Take(rank_, peer));
  const std::string& address = roster_.AddressOf(peer, rank_);
  pending_.emplace(peer, "it does not answer");
  if (rank_ <= peer) {
    begun_[peer] = true;
    const bool ucx = roster_.members[rank_].ucx || roster_.members[peer].ucx;
    const Introduction introduction = {ucx ? Purpose::kUcxLink : Purpose::kLink, rank_, peer};
    return broker_.Dial(peer, {connector_.terms(), {address}, introduction, true});
  }
  // Any other failure means that the peer is dead, which the overlay reports, or out of reach.
  const auto knocked = [this, peer](const Result<Connection>& knock) {
    if (knock.status().code() == Code::kResourceExhausted && !begun_[peer])
      Settle(peer, knock.status());
  };
  connector_.Dial(address, {Purpose::kKnock, rank_, peer}, knocked,
                  [this, peer](const Status& why) {
                    if (pending_.contains(peer)) pending_[peer] = why.message();
                    return why.code() == Code::kUnavailable;
                  });
}

void RankLinks::AskToDrain(int peer) {
  if (!asked_to_drain_.insert(peer).second) return;
  connector_.Dial(roster_.AddressOf(peer, rank_), {Purpose::kDrain, rank_, peer},
                  [this, peer](const Result<Connection>&) { asked_to_drain_.erase(peer); });
}

void RankLinks::Accept(Connection connection) {
  const auto [purpose, peer, own] = connection.introduction;
  if (purpose == Purpose::kDrain) options_.emit(DrainRequest());
  if (purpose == Purpose::kKnock && rank_ < peer) Request(peer);
  if (!LinkBroker::IsLink(purpose) || begun_[peer]) return;
  begun_[peer] = true;
  broker_.Take(peer, std::move(connection));
}

void RankLinks::OnDeparture(int peer) {
  if (peer == rank_ || begun_[peer]) return;
  if (roster_.KindBetween(rank_, peer) == LinkKind::kInProcess) return;  // The hub knows.
  Settle(peer, Status(Code::kUnavailable, "the other side is gone"));
}

void RankLinks::Settle(int peer, Result<std::unique_ptr<Link>> link, const Socket* stream) {
  if (link.ok()) Log(LogLevel::kDebug, "rank {}: {} link to rank {}", rank_, (*link)->kind(), peer);
  begun_[peer] = true;
  pending_.erase(peer);
  if (stream != nullptr) streams_[peer] = stream;
  options_.emit(LinkEvent{peer, std::move(link)});
}

LinkWatch::Waiting RankLinks::Survey() const {
  LinkWatch::Waiting waiting;
  for (const auto& [peer, setback] : pending_) waiting[peer] = UINT64_MAX;
  for (const auto& [peer, socket] : streams_) {
    if (const auto confirmed = socket->Unanswered()) waiting[peer] = *confirmed;
  }
  // While whole ranks are silent, the verdict is the overlay's.
  if (!waiting.empty() && !overlay_.Calm()) waiting.clear();
  return waiting;
}

void RankLinks::OnStuck(int peer) {
  if (overlay_.DepartureOf(peer) != nullptr || !reported_.insert(peer).second) return;
  const std::string& address = roster_.AddressOf(peer, rank_);
  const auto pending = pending_.find(peer);
  std::string symptom =
      pending != pending_.end()
          ? fmt::format("no link to {} has opened in {:g} s: {}", address, Seconds(patience_),
                        pending->second)
          : fmt::format(
                "nothing that was sent to {} has got through for {:g} s, though both ranks are "
                "alive. A firewall may have dropped the connection, or the network passes only "
                "small packets: check the MTU",
                address, Seconds(patience_));
  options_.report({rank_, peer, {Code::kPeerFailed, std::move(symptom)}});
}

}  // namespace plait
