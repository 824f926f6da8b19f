// Finds data links that get nowhere though the overlay hears from both their ranks: a firewall has
// forgotten the connection or blocks the pair, or the network passes only small packets.
#pragma once

#include <map>

#include "node/link_broker.h"
#include "node/overlay.h"

namespace plait {

// Lives on the scheduler.
class LinkWatch {
 public:
  // `report` runs at most once for each link.
  LinkWatch(Scheduler& scheduler, const LinkBroker& broker, const Overlay& overlay,
            const Roster& roster, int rank, Duration peer_timeout,
            std::function<void(const LinkFailure&)> report);

 private:
  struct Suspect {
    std::optional<std::uint64_t> confirmed;  // Null while the link is being opened.
    Duration stuck{};
  };

  void Tick();
  std::string Symptom(int peer) const;

  const LinkBroker& broker_;
  const Overlay& overlay_;
  const Roster& roster_;
  const int rank_;
  const Duration tick_;
  const Duration patience_;
  const std::function<void(const LinkFailure&)> report_;
  std::map<int, Suspect> suspects_;
  std::set<int> reported_;
  Timer timer_;
};

}  // namespace plait
