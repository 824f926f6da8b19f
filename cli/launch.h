// `plait run`: starts the ranks of a job on this host and sees them to their end.
#pragma once

#include <string>
#include <vector>

namespace plait::cli {

inline constexpr int kMostLocalRanks = 4096;

struct LaunchOptions {
  int ranks = 1;
  std::vector<std::string> command;
  bool keep_going = false;  // Leave the other ranks running when one fails.
  bool prefix_output = true;
  // Starts a rank that has failed again, to join those who go on.
  bool respawn = false;
  int most_respawns = 10;      // Of one rank in a row. A process that lasts a minute ends the row.
  double respawn_delay = 0.1;  // In seconds. It doubles along a row, up to half a minute.
};

// Returns the exit code of the first rank that failed, 128 + N if signal N ended it, or 0. A
// failure does not count once the job has admitted that rank again.
int Launch(const LaunchOptions& options);

}  // namespace plait::cli
