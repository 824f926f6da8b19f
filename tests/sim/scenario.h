// A random program of collectives on a simulated cluster, with at most one rank at fault.
#pragma once

#include <cstdint>
#include <string>

namespace plait::sim {

struct Report {
  std::string violation;  // Empty if all went as it must.
  std::uint64_t trace = 0;
  int successes = 0;
  int failures = 0;
};

// Checks that every call ends exactly once, with the right value or naming the right culprit, that
// nothing writes to its buffers afterwards, and that nothing is left. Size 0 draws one.
Report RunScenario(std::uint64_t seed, int size = 0);

}  // namespace plait::sim
