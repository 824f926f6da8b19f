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
  struct Call {
    std::string title;
    Duration age{};
  };
  static constexpr std::size_t kMostCalls = 4;
  static constexpr std::size_t kMostKeys = 1024;

  // Keeps the oldest few, and counts the rest.
  void Add(Call call);

  std::string Encode() const;
  static Activity Decode(std::string_view bytes);

  // "in all_reduce #7 for 31 s", or "in no call, after barrier #6".
  std::string Describe(bool with_ages) const;

  State state = State::kSilent;
  std::uint64_t made = 0;   // How many calls without a key.
  std::string last;         // The last of them that has ended.
  std::vector<Call> calls;  // In flight, in this group or another of the rank's. Oldest first.
  std::uint64_t more_calls = 0;
  std::vector<std::uint64_t> keys;  // A hash of each in flight. With kMostKeys there may be more.
  std::string links;
};

}  // namespace plait
