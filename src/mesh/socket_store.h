// The store of a job that brings none. Rank 0 relays each entry to every process, which keeps a
// copy of them all; the first value of a key stands.
#pragma once

#include <memory>
#include <string>

#include "mesh/settings.h"
#include "plait/store.h"

namespace plait {

// Processes may start in any order. `round` counts this process's start-ups, and keeps it from the
// store of an earlier one. Not thread-safe.
Result<std::shared_ptr<Store>> OpenSocketStore(const Placement& placement, const Settings& settings,
                                               int round);

}  // namespace plait
