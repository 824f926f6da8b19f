// `plait doctor`.
#pragma once

namespace plait::cli {

// Prints what this host has, and what to do about what it lacks. With `build`, it also compiles the
// parts for PyTorch. Gives the exit code, which is 1 if something that is needed does not work.
int Doctor(bool build);

}  // namespace plait::cli
