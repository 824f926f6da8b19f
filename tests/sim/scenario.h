// A random program on a simulated cluster, with a fault, and the ranks' recovery from it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace plait::sim {

enum class Fault : std::uint8_t {
  kNone,     // Ranks go as soon as they are through, with or without a goodbye.
  kStall,    // A rank freezes, or the network is cut, for less than the peer timeout.
  kSuspend,  // All ranks freeze for longer than that.
  kSlow,     // A rank is late enough for a warning.
  kLate,     // It is late enough for the deadline.
  kAbort,
  kMismatch,
  kLeave,
  kKill,
  kFreeze,  // It may wake after it has been dropped.
  kCut,     // The network falls in two for good.
  kFlap,    // It does so, and heals at any time from about the peer timeout on.
};
inline constexpr int kFaults = 12;

struct Report {
  std::string violation;  // Empty if all went as it must.
  std::uint64_t trace = 0;
  int successes = 0;
  int failures = 0;
  int recoveries = 0;
};

// Checks that every call ends exactly once and in time, with the right value or naming the right
// culprit; that nothing writes to its buffers afterwards, and nothing is left; that the warnings
// are the right ones; and that the survivors, and only a majority, end in one working group. What
// is not given is drawn.
Report RunScenario(std::uint64_t seed, int size = 0, std::optional<Fault> fault = {});

}  // namespace plait::sim
