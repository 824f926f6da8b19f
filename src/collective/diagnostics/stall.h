// Working out, from what every rank says that it is doing, whom a late call is waiting for.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "collective/engine/operation.h"
#include "membership/activity.h"

namespace plait {

// Adds a call in flight. `own` says whether its job is the one that the activity is for.
void AddCall(const Operation& operation, bool own, TimePoint now, Activity& activity);

// Whether the rank whose activity this is has yet to make a collective.
bool HasNotMade(const Activity& activity, const Operation& operation);

// "shm 0-2, 5; tcp 3"
std::string DescribeLinks(const PeerTable& peers);

struct Stall {
  // `activities` are by rank in the job.
  static Stall Of(const Operation& operation, std::span<const Activity> activities);

  std::vector<int> culprits;
  std::string text;  // "rank 2 has not made the call:", and a table of who is in which call.
};

}  // namespace plait
