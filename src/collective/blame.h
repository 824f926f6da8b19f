// Deciding whether a call is lost, and wording who is at fault.
//
// A rank may well finish its last call and exit while others are still in that call, and they must
// succeed. So a departure fails only the calls that the rank cannot have finished.
#pragma once

#include <map>
#include <span>
#include <string>

#include "collective/operation.h"

namespace plait {

// What a rank says when it leaves.
struct Farewell {
  std::string Encode() const;
  static Farewell Decode(std::string_view bytes);

  std::string reason;
  std::map<std::uint64_t, std::uint64_t> ended;  // Stream::ended of each group, by id.
};

class Blame {
 public:
  Blame(const PeerTable& peers, Duration peer_timeout)
      : peers_(peers), peer_timeout_(peer_timeout) {}

  // Each gives the cause, or success if the call may go on.
  // A rank cannot have finished a call that starts only after it has gone.
  Status AtStart(const Operation& operation) const;
  Status WhileRunning(const Operation& operation, TimePoint now) const;

  // For no call in particular: the first rank that has gone, if any has.
  Status InGroup(const GroupState& group) const;

 private:
  bool Loses(const PeerTable::Trouble& trouble, const Operation& operation, TimePoint now) const;
  bool LosesTransfer(const PeerTable::Trouble& trouble, const Operation& operation) const;

  const PeerTable& peers_;
  const Duration peer_timeout_;
};

}  // namespace plait
