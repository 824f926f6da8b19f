// Liveness and fan-out, peer to peer.
//
// Rank r keeps a connection to each of r + 1, r + 2, r + 4, ... and gets one from each of r - 1,
// r - 2, r - 4, ... So no rank is special, and news reaches all in O(log N) hops by many paths.
// Neighbours exchange heartbeats, and only a neighbour ever blames a rank, on what its own
// connection shows. Everyone passes on what is new to them, in the order in which they learnt it;
// that keeps a cause ahead of its effects everywhere.
#pragma once

#include <optional>
#include <vector>

#include "mesh/channel.h"
#include "mesh/events.h"
#include "mesh/gate.h"
#include "mesh/roster.h"

namespace plait {

// Lives on the scheduler.
class Overlay {
 public:
  // Dials the neighbours. `connected` is kept when all connections stand, or fails with the first
  // departure.
  Overlay(Scheduler& scheduler, Gate& gate, const Roster& roster, int rank, Duration peer_timeout,
          OnMeshEvent emit, Promise<> connected);

  void Accept(Connection connection);
  void Announce(std::string_view body);
  // Says goodbye. `heard` is kept when the neighbours have hung up, or have had their time to.
  void Leave(std::string farewell, Promise<> heard);

 private:
  struct Neighbour {
    int rank = 0;
    bool dialed = false;
    bool ended = false;
    std::unique_ptr<Channel> channel;
    std::vector<std::string> backlog;  // Until there is a channel.
    Duration silence{};
  };

  void Attach(Neighbour& neighbour, std::unique_ptr<Socket> socket);
  void OnFrame(Neighbour& from, std::string_view frame);
  void Flood(std::string_view frame, const Neighbour* except);
  void Depart(Departure departure, const Neighbour* from);
  void End(Neighbour& neighbour);
  void CheckHeard();
  void Tick();

  const Roster& roster_;
  const int rank_;
  const Duration peer_timeout_;
  const Duration tick_;
  OnMeshEvent emit_;
  std::vector<Neighbour> neighbours_;
  std::vector<bool> departed_;
  std::vector<std::uint64_t> last_notice_;  // By origin.
  std::optional<Promise<>> connected_;
  std::optional<Promise<>> heard_;
  bool leaving_ = false;
  Timer timer_;
};

}  // namespace plait
