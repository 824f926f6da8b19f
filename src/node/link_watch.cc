#include "node/link_watch.h"

#include <fmt/core.h>

namespace plait {

// A link is first seen to be stuck up to a tick, and one repetition, after it has become so.
LinkWatch::LinkWatch(Scheduler& scheduler, const LinkBroker& broker, const Overlay& overlay,
                     const Roster& roster, int rank, Duration peer_timeout,
                     std::function<void(const LinkFailure&)> report)
    : broker_(broker),
      overlay_(overlay),
      roster_(roster),
      rank_(rank),
      tick_(TickFor(peer_timeout)),
      patience_(peer_timeout - 2 * tick_),
      report_(std::move(report)),
      timer_(scheduler) {
  if (roster.size() > 1) timer_.Start(tick_, [this] { Tick(); });
}

void LinkWatch::Tick() {
  timer_.Start(tick_, [this] { Tick(); });
  const std::map<int, Suspect> before = std::exchange(suspects_, {});
  for (const auto& [peer, setback] : broker_.pending()) suspects_[peer] = {};
  for (const auto& [peer, socket] : broker_.sockets()) {
    if (const auto confirmed = socket->Unanswered()) suspects_[peer] = {confirmed};
  }
  // While whole ranks are silent, the verdict is the overlay's.
  if (!suspects_.empty() && !overlay_.Calm()) suspects_.clear();
  for (auto& [peer, suspect] : suspects_) {
    const auto earlier = before.find(peer);
    if (earlier == before.end() || earlier->second.confirmed != suspect.confirmed) continue;
    suspect.stuck = earlier->second.stuck + tick_;
    if (suspect.stuck >= patience_ && overlay_.DepartureOf(peer) == nullptr &&
        reported_.insert(peer).second) {
      report_({rank_, peer, {Code::kPeerFailed, Symptom(peer)}});
    }
  }
}

std::string LinkWatch::Symptom(int peer) const {
  const std::string& address = roster_.AddressOf(peer, rank_);
  if (const auto pending = broker_.pending().find(peer); pending != broker_.pending().end()) {
    return fmt::format("no link to {} has opened in {:g} s: {}", address, Seconds(patience_),
                       pending->second);
  }
  return fmt::format(
      "nothing that was sent to {} has got through for {:g} s, though both ranks are alive. A "
      "firewall may have dropped the connection, or the network passes only small packets: check "
      "the MTU",
      address, Seconds(patience_));
}

}  // namespace plait
