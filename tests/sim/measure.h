// What an all-reduce costs in a simulated job whose network has a fixed latency and rate.
#pragma once

#include "sim/cluster.h"

namespace plait::sim {

inline constexpr int kRanksOnAHost = 8;
inline constexpr Model kTenGigabits = {.between = {std::chrono::microseconds(20), 1.25e9},
                                       .inside = {std::chrono::microseconds(1), 1e10}};

// The counts are those of the rank, or the host, that has the most.
struct Cost {
  Duration time{};
  std::size_t messages = 0;
  std::size_t bytes = 0;
  std::size_t bytes_from_host = 0;
  std::size_t links = 0;
  std::size_t connections = 0;  // Links, and those of the overlay.
};

// Of a second call, whose links are open. It fails if any rank's sum is wrong.
Result<Cost> MeasureAllReduce(Cluster& cluster, std::size_t bytes);

}  // namespace plait::sim
