// Start-up through the store: every process posts its details and reads those of the others. Only
// then is it known whether the job spans hosts, so TCP addresses follow in a second round, if at
// all.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "bootstrap/store_all_gather.h"
#include "membership/membership.h"
#include "plait/store.h"

namespace plait {

struct Bootstrap {
  std::shared_ptr<const Roster> roster;
  int first_rank = 0;  // Of this process's devices.
  // Whether every member on this host has a core to itself.
  bool cores_suffice = false;
  int threads = 1;  // That each member of this process may use for large copies.
};

// Blocks until all processes have come. `memberships`, one for each device of this process, are
// left listening but not started. `global_rank` is that of the first, or negative if it is its rank
// here. It advertises the address that leads to `store_host`, which may be empty.
Result<Bootstrap> RunBootstrap(const StoreAllGather& all_gather,
                               std::span<Membership* const> memberships, int global_rank,
                               const std::string& store_host, const Settings& settings);

// Has `membership` listen under new addresses, and on TCP too unless `tcp_host` is empty.
Result<Addresses> ListenAnew(Membership& membership, const std::string& tcp_host,
                             const Settings& settings);

}  // namespace plait
