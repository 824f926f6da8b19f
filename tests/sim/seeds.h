// Which seeds a run of the simulator tries.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <functional>

namespace plait::sim {

inline std::uint64_t Setting(const char* name, std::uint64_t otherwise) {
  const char* value = std::getenv(name);
  return value == nullptr ? otherwise : std::stoull(value);
}

// Stops at the first that fails.
inline void ForEachSeed(const std::function<void(std::uint64_t)>& run) {
  const std::uint64_t first = Setting("SIM_FIRST_SEED", 1);
  for (std::uint64_t seed = first; seed < first + Setting("SIM_SEEDS", 1000); ++seed) {
    run(seed);
    ASSERT_FALSE(testing::Test::HasFailure())
        << "replay: SIM_FIRST_SEED=" << seed << " SIM_SEEDS=1 ./dev test cpp -R sim";
  }
}

}  // namespace plait::sim
