// Finding the store of a job that brings none.
#pragma once

#include <memory>
#include <string>

#include "bootstrap/placement.h"
#include "bootstrap/store_all_gather.h"
#include "node/settings.h"

namespace plait {

struct StoreLocation {
  std::shared_ptr<Store> store;
  int task = 0;
  int tasks = 1;
  std::string host;  // At which this process has reached the store. Empty if it has no need to.
};

// Rank 0 opens the store, and the others wait for it, so they may start in any order. `round`
// counts this process's start-ups, and keeps it from the store of an earlier one.
Result<StoreLocation> OpenStore(const Placement& placement, const Settings& settings, int round,
                                const Patience& patience);

// `wanted`, or else one near the end of PLAIT_PORTS, which links take from the start.
int StorePort(int wanted, const Settings& settings);

}  // namespace plait
