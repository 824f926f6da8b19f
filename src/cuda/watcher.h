// Turns a GPU's events into futures.
//
// One thread asks after the oldest event of each stream. It cannot block on one, which would hide
// the others, and a callback on a stream would stall it and never come after an error. So it yields
// while events end quickly, naps when they do not, and sleeps when there are none.
#pragma once

#include <deque>
#include <map>

#include "base/mutex.h"
#include "cuda/runtime.h"
#include "plait/accelerator.h"

namespace plait::cuda {

// Thread-safe, and never destroyed once started.
class Watcher {
 public:
  explicit Watcher(int gpu) : gpu_(gpu) {}

  Status Start();
  // Ready when what is now on the stream has ended, and then with `failure` if that is one. The GPU
  // must be the current device.
  Future<> Watch(cudaStream_t stream, std::vector<std::shared_ptr<void>> kept, Status failure);

 private:
  struct Watched {
    cudaEvent_t event = nullptr;
    std::vector<std::shared_ptr<void>> kept;
    Status outcome;
    Promise<> promise = Promise<>();
  };

  void Serve();
  std::deque<Watched> TakeEnded() PLAIT_REQUIRES(mutex_);

  const int gpu_;
  Mutex mutex_;
  Condition added_;
  std::map<cudaStream_t, std::deque<Watched>> streams_
      PLAIT_GUARDED_BY(mutex_);  // Those with something to watch.
  std::vector<cudaEvent_t> spare_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait::cuda
