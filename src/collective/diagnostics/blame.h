// Deciding whether a call is lost, and wording who is at fault.
//
// A rank may well finish its last call and exit while others are still in that call, and they must
// succeed. So a departure fails only the calls that the rank cannot have finished.
#pragma once

#include "collective/engine/operation.h"

namespace plait {

class Blame {
 public:
  explicit Blame(Duration peer_timeout) : peer_timeout_(peer_timeout) {}

  // Each gives the cause, or success if the call may go on.
  // A rank cannot have finished a call that starts only after it has gone.
  static Status AtStart(const Operation& operation);
  Status WhileRunning(const Operation& operation, TimePoint now) const;

  // For no call in particular: the first rank that has gone, if any has.
  static Status InGroup(const GroupState& group);
  // The same, or else a link that has failed.
  static Status ToShrink(const GroupState& group);

 private:
  bool Loses(const Trouble& trouble, const Operation& operation, TimePoint now) const;

  const Duration peer_timeout_;
};

}  // namespace plait
