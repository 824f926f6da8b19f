// What one rank knows of another's absence from a group.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "membership/events.h"

namespace plait {

// A member that has departed, or from which nothing more can come, or both.
struct Trouble {
  int rank = 0;                        // In the job.
  std::optional<Departure> departure;  // From the job, or from this group. The first word stands.
  TimePoint departed_at;
  std::optional<std::uint64_t> calls_ended;  // If it said goodbye to this group.
  Status link_failure;
  TimePoint link_failed_at;
  bool link_works = false;  // It has only sent its last for this group, and still takes messages.
  std::optional<LinkFailure> verdict;  // On a link that has failed while both ranks live.
};

// In the order in which they came to light.
using Troubles = std::vector<Trouble>;

inline Trouble& TroubleOf(Troubles& troubles, int rank) {
  const auto found = std::ranges::find(troubles, rank, &Trouble::rank);
  return found != troubles.end() ? *found : troubles.emplace_back(Trouble{.rank = rank});
}

// What a rank tells all others when it closes a group.
struct CloseNotice {
  std::string Encode() const;
  static std::optional<CloseNotice> Decode(std::string_view bytes);

  std::uint64_t group = 0;
  std::string reason;
  std::uint64_t calls_ended = 0;
  // The members, by their ranks in the job, that it has a link to. Each gets a kCloseMessage after
  // all else of the group's, unless the link itself closes.
  std::vector<int> linked;
};

}  // namespace plait
