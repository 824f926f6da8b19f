// One member's view of who is in the job: connecting, liveness and fan-out.
#pragma once

#include <memory>
#include <string>

#include "mesh/link_broker.h"
#include "mesh/overlay.h"

namespace plait {

// All its work is done on the platform's scheduler, which must have stopped running its tasks by
// the time it is destroyed.
class Mesh {
 public:
  struct Options {
    std::shared_ptr<const Roster> roster;
    int rank = 0;
    Duration peer_timeout{};
    std::shared_ptr<LocalHub> hub;  // Shared by the members of one process.
  };

  explicit Mesh(Platform platform) : scheduler_(platform.scheduler), gate_(platform) {}

  // These two come first, before the scheduler runs. The future is ready when the overlay stands.
  Result<std::string> Listen(std::string_view address) { return gate_.Listen(address); }
  Future<> Start(Options options, OnMeshEvent on_event);

  // The rest is thread-safe, and takes effect in the order of the calls.

  // Leads to a LinkEvent, unless there has been one.
  void RequestLink(int peer);
  // Sends every other rank a Notice.
  void Announce(std::string body);
  // Sends every other rank a Departure. The future is ready when it is safe to stop.
  Future<> Leave(std::string farewell);

 private:
  void Accept(Connection connection);

  Scheduler& scheduler_;
  Options options_;
  Gate gate_;
  std::unique_ptr<LinkBroker> broker_;
  std::unique_ptr<Overlay> overlay_;
};

}  // namespace plait
