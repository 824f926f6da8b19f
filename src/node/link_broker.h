// Opens data links when they are first needed, each of the best kind for its pair of ranks.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "node/connector.h"
#include "node/events.h"
#include "node/roster.h"
#include "transport/local_link.h"
#include "transport/open_link.h"

namespace plait {

// Lives on the scheduler.
class LinkBroker {
 public:
  LinkBroker(Scheduler& scheduler, Connector& connector, const Roster& roster, int rank,
             std::shared_ptr<LocalHub> hub, PortRange ports, OnNodeEvent emit);
  ~LinkBroker();

  void Request(int peer);
  void AskToDrain(int peer);
  void Accept(Connection connection);
  // A link that is being opened runs its course: the peer may have sent on it before it went.
  void OnDeparture(int peer);

  // The links that are being opened, each with what has last got in the way.
  const std::map<int, std::string>& pending() const { return pending_; }
  // The sockets of the TCP links, which last until the node has left.
  const std::map<int, const Socket*>& sockets() const { return sockets_; }

 private:
  void Upgrade(int peer, std::unique_ptr<Socket> socket);
  void Settle(int peer, Result<std::unique_ptr<Link>> link);

  Scheduler& scheduler_;
  Connector& connector_;
  const Roster& roster_;
  const int rank_;
  const std::shared_ptr<LocalHub> hub_;
  const PortRange ports_;
  OnNodeEvent emit_;
  std::vector<bool> begun_;  // By peer: its LinkEvent is on its way, or was sent.
  std::map<int, std::string> pending_;
  std::map<int, const Socket*> sockets_;
  std::set<int> asked_to_drain_;
  std::shared_ptr<shm::Arena> arena_;
  std::map<int, std::unique_ptr<shm::Opening>> openings_;
};

}  // namespace plait
