// Start-up through the store: every process posts a card and reads those of the others. Only then
// is it known whether the job spans hosts, so TCP addresses follow in a second round, if at all.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "mesh/mesh.h"
#include "plait/store.h"

namespace plait {

// When a blocking wait gives up.
struct Patience {
  TimePoint deadline = kNever;
  std::function<bool()> interrupted;  // May be empty.
};

// The most entries that a process sets.
inline constexpr int kMeetingRounds = 2;

struct Meeting {
  std::shared_ptr<const Roster> roster;
  int first_rank = 0;  // Of this process's devices.
  // Whether every member on this host has a core to itself.
  bool cores_suffice = false;
};

// Blocks until all `tasks` processes have come. `meshes`, one for each device of this process, are
// left listening but not started.
Result<Meeting> Meet(Store& store, int task, int tasks, std::span<Mesh* const> meshes,
                     const Settings& settings, const Patience& patience);

}  // namespace plait
