// A stream whose two ends are in one process. Messages are handed over as they are.
#pragma once

#include "remote/worker/worker.h"

namespace plait::eager {

// Each runs a task on that side's scheduler, in order, or drops it if that side has gone.
struct TaskPosters {
  std::function<void(std::function<void()>)> to_worker;
  std::function<void(std::function<void()>)> to_client;
};

std::unique_ptr<Stream> MakePipe(Worker& worker, Stream::Events& events, TaskPosters posters);

// One to nowhere, which breaks with `cause`.
std::unique_ptr<Stream> MakeBrokenPipe(Scheduler& scheduler, Stream::Events& events, Status cause);

}  // namespace plait::eager
