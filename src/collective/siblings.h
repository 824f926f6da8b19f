// The groups that one rank belongs to. Each has a member of its own, and they know nothing of each
// other, except this: a rank that is missing from one group's call is often stuck in another's.
#pragma once

#include <memory>

#include "collective/progress_engine.h"

namespace plait {

// Both are thread-safe.
void EnlistSibling(int global_rank, const std::shared_ptr<ProgressEngine>& driver);
Activity ActivityOf(int global_rank, ProgressEngine& own, Duration patience);

}  // namespace plait
