// Opens links, for ranks and workers alike: it dials or takes a connection, and makes of it shared
// memory, a stream or a link over UCX. Who calls whom is for its user to say.
#pragma once

#include <deque>
#include <map>

#include "node/connector.h"
#include "transport/shm/opening.h"
#include "transport/ucx/link.h"

namespace plait {

// Lives on the connector's scheduler.
class LinkBroker {
 public:
  using Id = std::uint64_t;  // The user's name for a link.

  struct Options {
    PortRange ucx_ports;
    // Then a payload for several peers is copied once. Otherwise a link's memory goes with it.
    bool one_arena = false;
    // Once for each link that is not dropped. `stream` is the link's socket, if that carries it.
    std::function<void(Id, Result<std::unique_ptr<Link>>, const Socket* stream)> on_settled;
    // A try has failed, and another follows.
    std::function<void(Id, const Status&)> on_setback;
  };
  struct Route {
    Handshake::Terms terms;
    std::vector<std::string> addresses;   // The best comes first.
    Introduction introduction;            // For kLink or kUcxLink.
    bool outlasts_outages = false;        // Whether a network that fails at once gets the timeout.
    std::vector<std::string> if_refused;  // For when nothing listens at the addresses.
  };

  static bool IsLink(Purpose purpose) {
    return purpose == Purpose::kLink || purpose == Purpose::kUcxLink;
  }

  LinkBroker(Scheduler& scheduler, Connector& connector, Options options)
      : scheduler_(scheduler), connector_(connector), options_(std::move(options)) {}

  void Dial(Id id, Route route);
  void Take(Id id, Connection connection);
  void Drop(Id id) { openings_.erase(id); }

 private:
  struct Opening {
    Route route;
    std::deque<std::pair<std::string, Duration>> tries;  // Each with its timeout.
    Status failure;
    std::unique_ptr<shm::Opening> memory;
  };

  void TryNext(Id id);
  void OnFailedTry(Id id, const Status& why);
  Status ShareMemory(Id id, std::unique_ptr<Socket> socket);
  void Settle(Id id, Result<std::unique_ptr<Link>> link, const Socket* stream = nullptr);

  Scheduler& scheduler_;
  Connector& connector_;
  const Options options_;
  std::shared_ptr<shm::Arena> arena_;
  std::map<Id, Opening> openings_;
};

}  // namespace plait
