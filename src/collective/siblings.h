// The runtimes that one rank has: those of jobs that it has joined separately, and of groups that
// have shrunk. They know nothing of each other, except this: a rank that is missing from one's call
// is often stuck in another's, or waits there to shrink.
#pragma once

#include <memory>

#include "collective/engine/progress_engine.h"

namespace plait {

// All are thread-safe.
void EnlistSibling(int global_rank, const std::shared_ptr<ProgressEngine>& engine);
Activity ActivityOf(int global_rank, ProgressEngine& own, Duration patience);
void TellSiblings(int global_rank, const ProgressEngine& own, const ShrinkRequest& request);

}  // namespace plait
