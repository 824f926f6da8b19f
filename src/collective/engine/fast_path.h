// The short way for the calls whose latency matters most: a blocking barrier or small all-reduce in
// place, over shared memory, while nothing else is in flight.
//
// It sends the messages that an operation would, but makes no operation. It only ever succeeds: at
// any delay or disagreement it gives up, and an operation carries on from the signatures already
// sent. Messages stay among the stream's early ones until then, so there is nothing to hand over.
#pragma once

#include "collective/engine/group_state.h"

namespace plait {

class FastPath {
 public:
  static bool Fits(const GroupState& group, const Call& call);

  FastPath(GroupState& group, const Call& call)
      : group_(group), call_(call), signature_(Sign(call, group.rank, group.size())) {}

  // Returns to how many of the pattern's peers it could send at once.
  std::size_t Send(PeerTable& peers) const;

  // Whether every peer's signature has come.
  bool Arrived();

  // Whether all whose signatures are missing were last seen on other CPUs than this thread's.
  bool AwaitsOnlyOtherCpus(PeerTable& peers) const;

  // Needs Send and Arrived. Ends the call and returns true, unless a peer disagrees.
  bool Finish();

 private:
  std::byte* data() const { return call_.input ? call_.input.tensors[0].data() : nullptr; }
  std::size_t bytes() const { return signature_.count * SizeOf(signature_.dtype); }

  GroupState& group_;
  const Call& call_;
  const Signature signature_;
  std::array<Message*, Topology::kMostAllPairs> messages_ = {};  // By rank.
  std::size_t seen_ = 0;                                         // Of the early messages.
  int arrived_ = 1;
};

}  // namespace plait
