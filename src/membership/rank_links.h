// A rank's data links: one to each peer, opened when it is first needed. The lower rank dials, and
// the higher one knocks to ask for that.
//
// It also reports those that get nowhere though the overlay hears from both their ranks: a firewall
// has forgotten the connection or blocks the pair, or the network passes only small packets.
#pragma once

#include <set>

#include "membership/overlay.h"
#include "node/link_broker.h"
#include "node/link_watch.h"
#include "transport/local_link.h"

namespace plait {

// Lives on the scheduler.
class RankLinks {
 public:
  struct Options {
    int rank = 0;
    Duration peer_timeout{};
    std::shared_ptr<LocalHub> hub;
    PortRange ports;
    OnJobEvent emit;
    std::function<void(const LinkFailure&)> report;  // At most once for each link.
  };

  RankLinks(Scheduler& scheduler, Connector& connector, const Overlay& overlay,
            const Roster& roster, Options options);
  ~RankLinks();

  void Request(int peer);
  void AskToDrain(int peer);
  void Accept(Connection connection);
  // A link that is being opened runs its course: the peer may have sent on it before it went.
  void OnDeparture(int peer);
  // Before any link is destroyed.
  void StopWatching() { watch_.reset(); }

 private:
  void Settle(int peer, Result<std::unique_ptr<Link>> link, const Socket* stream = nullptr);
  LinkWatch::Waiting Survey() const;
  void OnStuck(int peer);

  Connector& connector_;
  const Overlay& overlay_;
  const Roster& roster_;
  const Options options_;
  const int rank_;
  // A link is first seen to be stuck up to a tick, and one repetition, after it has become so.
  const Duration patience_;
  std::vector<bool> begun_;             // By peer: its LinkEvent is on its way, or was sent.
  std::map<int, std::string> pending_;  // Each with what has last got in the way.
  std::map<int, const Socket*> streams_;
  std::set<int> asked_to_drain_;
  std::set<int> reported_;
  LinkBroker broker_;
  std::optional<LinkWatch> watch_;
};

}  // namespace plait
