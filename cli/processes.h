// Starting processes so that none outlives the launcher.
//
// Each rank leads a session of its own, so one signal reaches all that it started. What escapes
// from there comes back to the launcher, a subreaper, when its parent ends. And if the launcher is
// killed outright, a guardian process sees its pipe close and ends the ranks' groups.
#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "base/fd.h"

namespace plait::cli {

struct Child {
  pid_t pid = 0;
  Fd out;
  Fd err;
};

class Processes {
 public:
  static Result<Processes> Create();

  // Only a child that `reads_input` gets the launcher's standard input.
  Result<Child> Spawn(const std::vector<std::string>& command,
                      const std::map<std::string, std::string>& variables, bool reads_input);

  // For a child that has been reaped: kills what is left of its group.
  void Forget(pid_t pid) const;

  // Kills and reaps every descendant.
  static void KillAll();

 private:
  explicit Processes(Fd guardian) : guardian_(std::move(guardian)) {}
  Fd guardian_;  // Takes a pid to watch, or its negative to forget it.
};

}  // namespace plait::cli
