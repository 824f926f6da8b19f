// Liveness and fan-out, peer to peer.
//
// Rank r keeps a connection to each of r + 1, r + 2, r + 4, ... and gets one from each of r - 1,
// r - 2, r - 4, ... So no rank is special, and news reaches all in O(log N) hops by many paths. A
// neighbour that goes is replaced by the next rank after it, so those who remain stay connected.
//
// Neighbours exchange heartbeats, and only a neighbour ever blames a rank, on what its own
// connection shows. Everyone passes on what is new to them, in the order in which they learnt it;
// that keeps a cause ahead of its effects everywhere.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "membership/events.h"
#include "membership/news_log.h"
#include "membership/roster.h"
#include "node/connector.h"
#include "node/frame_socket.h"

namespace plait {

// After so long, a rank warns of a silent peer.
inline constexpr Duration kSilenceWarning = std::chrono::seconds(5);

// How often a rank looks at its peers.
inline Duration TickFor(Duration peer_timeout) {
  return std::min<Duration>(std::chrono::seconds(1), peer_timeout / 8);
}

// Lives on the scheduler.
class Overlay {
 public:
  struct Listeners {
    OnJobEvent emit;
    std::function<void(std::string_view)> warn;
  };

  Overlay(Scheduler& scheduler, Connector& connector, const Roster& roster, int rank,
          Duration peer_timeout, Listeners listeners);

  // Dials the neighbours. `connected` is kept when all have answered, or fails with the first
  // departure.
  void Start(Promise<> connected);
  // Fails that promise, unless it has been kept.
  void FailToConnect(const Status& why);
  void Accept(Connection connection);
  void Announce(Notice::Topic topic, std::string_view body);
  // Hands the system what is queued, which otherwise waits for the end of the scheduler's round.
  void Flush();

  // Says goodbye. `heard` is kept when the neighbours have hung up, or after `patience`. From then
  // on it only tells the news to whoever connects.
  void Leave(std::string reason, Duration patience, Promise<> heard);

  // Whether every rank that has not departed seems to answer.
  bool Calm() const;
  // Null unless the rank has departed. The first word on that stands.
  const Departure* DepartureOf(int rank) const {
    const auto found = departures_.find(rank);
    return found == departures_.end() ? nullptr : &found->second;
  }
  // Whether this rank had been out of touch for a peer's timeout when it learnt of that departure.
  // The other may then have dropped it, and have passed the job on to newcomers before it exited.
  bool MayHaveHeirs(int rank) const { return unwitnessed_.contains(rank); }

 private:
  struct Neighbour {
    int rank = 0;
    bool dialing = false;
    bool was_connected = false;
    bool ended = false;
    std::string setback;  // Why the last dial got nowhere.
    std::unique_ptr<FrameSocket> frames;
    Duration silence{};
  };

  bool departed(int rank) const { return departures_.contains(rank); }
  bool Watched(const Neighbour& neighbour) const {
    return !neighbour.ended && !departed(neighbour.rank);
  }
  void Connect();
  void Dial(Neighbour& neighbour);
  void Attach(Neighbour& neighbour, std::unique_ptr<Socket> socket);
  void OnClosed(Neighbour& neighbour, const Status& why);
  void OnFailure(Neighbour& neighbour, const Status& why);
  void OnFrame(Neighbour& from, std::string_view frame);
  void Flood(std::string_view frame, bool lasting, const Neighbour* except);
  void Depart(Departure departure, const Neighbour* from);
  void End(Neighbour& neighbour);
  void CheckHeard();
  void NotePause();
  bool OutOfTouch();
  void Tick();
  void ReportSilence(int rank, bool silent);
  void NoteSilence(int witness, int rank, bool silent);

  const Clock& clock_;
  Connector& connector_;
  const Roster& roster_;
  const int rank_;
  const Duration peer_timeout_;
  const Duration tick_;
  const Listeners listeners_;

  std::list<Neighbour> neighbours_;
  std::map<int, Departure> departures_;
  std::set<int> unwitnessed_;
  TimePoint last_awake_;
  Duration paused_{};  // How long this rank itself has not run, in pauses that count until then.
  TimePoint paused_counts_until_;
  std::vector<bool> silent_;                // By rank: there has been a warning, and no word since.
  std::vector<std::uint64_t> last_notice_;  // By origin.
  NewsLog news_;
  std::optional<Promise<>> connected_;
  std::optional<Promise<>> heard_;
  bool ending_ = false;
  bool write_due_ = false;
  bool repair_due_ = false;
  Timer timer_;
  Timer write_timer_;
  Timer repair_timer_;
};

}  // namespace plait
