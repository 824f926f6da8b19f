// Opens data links when they are first needed, each of the best kind for its pair of ranks.
#pragma once

#include <map>
#include <vector>

#include "node/connector.h"
#include "node/events.h"
#include "node/roster.h"
#include "transport/local_link.h"
#include "transport/shm_opening.h"
#include "transport/ucx.h"

namespace plait {

// Lives on the scheduler.
class LinkBroker {
 public:
  LinkBroker(Connector& connector, const Roster& roster, int rank, std::shared_ptr<LocalHub> hub,
             PortRange ports, OnNodeEvent emit);
  ~LinkBroker();

  void Request(int peer);
  void Accept(Connection connection);
  // A link that is being opened runs its course: the peer may have sent on it before it went.
  void OnDeparture(int peer);

 private:
  void Upgrade(int peer, std::unique_ptr<Socket> socket);
  Status OpenShm(int peer, std::unique_ptr<Socket> socket);
  void Settle(int peer, Result<std::unique_ptr<Link>> link);

  Connector& connector_;
  const Roster& roster_;
  const int rank_;
  const std::shared_ptr<LocalHub> hub_;
  const PortRange ports_;
  OnNodeEvent emit_;
  std::vector<bool> begun_;  // By peer: its LinkEvent is on its way, or was sent.
  std::shared_ptr<shm::Arena> arena_;
  std::map<int, std::unique_ptr<shm::Opening>> openings_;
};

}  // namespace plait
