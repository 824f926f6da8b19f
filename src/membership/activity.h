// What one rank is doing, as it tells the others when a call is late and `plait status` when asked.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "plait/future.h"

namespace plait {

struct Activity {
  enum class State : std::uint8_t {
    kKnown,
    kBusy,      // It is there, but in a long step of a call, and could not be looked at.
    kSilent,    // It has not answered.
    kDeparted,  // It is out of the job.
  };
  struct CallSummary {
    std::string title;
    std::uint64_t group = 0;
    std::string group_name;  // Empty if the title says it all.
    Duration age{};
  };
  struct Progress {
    std::uint64_t group = 0;
    std::uint64_t made = 0;  // How many calls without a key.
  };
  // For CallSummary::group: the group is in another job of the rank's.
  static constexpr std::uint64_t kElsewhere = ~std::uint64_t{0};
  static constexpr std::size_t kMostCalls = 4;
  static constexpr std::size_t kMostKeys = 1024;
  static constexpr std::size_t kMostGroups = 128;

  // Keeps the oldest few, and counts the rest.
  void Add(CallSummary call);

  std::string Encode() const;
  static Activity Decode(std::string_view bytes);

  // "in all_reduce #7 for 31 s", or "in no call, after barrier #6". It names any group but `group`.
  std::string Describe(std::uint64_t group, bool with_ages) const;

  State state = State::kSilent;
  std::vector<Progress> groups;  // Those in which it has made calls most lately.
  CallSummary last;              // The last call without a key that has ended in the first of them.
  std::vector<CallSummary> calls;  // In flight, in any group. Oldest first.
  std::uint64_t more_calls = 0;
  std::vector<std::uint64_t> keys;  // A hash of each in flight. With kMostKeys there may be more.
  std::string links;
};

}  // namespace plait
