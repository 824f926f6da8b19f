// The short ways for the calls whose latency matters most: a small blocking collective or receive,
// over shared memory, while nothing else is in flight.
//
// They send and take the messages that an operation would, but make no operation. They only ever
// succeed: at any delay or disagreement they give up, and an operation carries on from the
// signatures already sent. Until the end, messages stay in their links, or wherever a poll has put
// them, so there is nothing to hand over.
#pragma once

#include "collective/engine/group_state.h"

namespace plait {

// What a look for a call's messages has found.
enum class Arrival : std::uint8_t { kComplete, kAwaited, kNeedsPoll };

class FastCollective {
 public:
  FastCollective(GroupState& group, PeerTable& peers, const Call& call, const FastPlan& plan)
      : group_(group), peers_(peers), call_(call), plan_(plan) {}

  // Returns to how many of the exchange's peers it could send at once.
  std::size_t Send() const;
  Arrival Look();
  // Whether all whose messages are missing were last seen on other CPUs than this thread's.
  bool AwaitsOnlyOtherCpus() const;
  // Straight after a complete look. Ends the call and returns true, unless a peer disagrees.
  bool Finish();

 private:
  bool Agreed() const;
  void Store() const;

  GroupState& group_;
  PeerTable& peers_;
  const Call& call_;
  const FastPlan& plan_;
  std::array<Message*, Topology::kMostAllPairs> messages_ = {};  // By rank.
  std::array<Message*, Topology::kMostAllPairs> early_ = {};     // Those that a poll has brought.
  std::size_t seen_ = 0;                                         // Of the stream's early messages.
};

// The same for a receive that names its source.
class FastReceive {
 public:
  static bool Fits(const GroupState& group, const PeerTable& peers, const Call& call);

  FastReceive(GroupState& group, PeerTable& peers, const Call& call)
      : group_(group), peers_(peers), call_(call), peer_(group.members[call.root]) {}

  Arrival Look();
  bool AwaitsOnlyOtherCpus() const { return peers_.cpus()[peer_] != CurrentCpu(); }
  bool Finish();

 private:
  GroupState& group_;
  PeerTable& peers_;
  const Call& call_;
  const int peer_;  // In the job.
  Message* offer_ = nullptr;
  bool in_mailbox_ = false;
};

}  // namespace plait
