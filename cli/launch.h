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
};

// Returns the exit code of the first rank that failed, 128 + N if signal N ended it, or 0.
int Launch(const LaunchOptions& options);

}  // namespace plait::cli
