// What a client keeps: the ops that it has issued, and its references to their outputs.
#pragma once

#include "base/mutex.h"
#include "graph/draft.h"
#include "remote/protocol/messages.h"

namespace plait::eager {

struct Op;
using OpPtr = std::shared_ptr<Op>;

// One thing that the user asked for. It has a *part*, an item with its id, on each worker that it
// involves: a copy has two. It is pending until all parts and all its inputs have succeeded, or one
// has failed. Only its client's scheduler may use it.
struct Op {
  struct Part {
    int worker = 0;
    std::uint64_t position = 0;  // In the worker's queue.
    std::size_t bytes = 0;       // What it counts for against back-pressure.
    bool open = true;
    bool peeks = false;
    std::vector<int> outputs;  // Which of the op's it gives, in its own order.
  };

  // Warns if an effect has been lost and nobody has looked.
  ~Op();

  std::uint64_t id = 0;
  std::string name;
  Site site;
  int device = -1;
  std::shared_ptr<const graph::Draft> function;
  std::vector<Part> parts;
  std::vector<Output> outputs;  // Devices are the cluster's numbers here.

  bool settled = false;
  Status error;
  Status echo;    // A derived error, which counts only if no root shows.
  int waits = 0;  // For parts and inputs.
  int inputs_left = 0;
  std::weak_ptr<Op> latest_input;  // That was pending when this was issued.
  bool recalled = false;           // Its open parts have been told to stop.
  std::vector<OpPtr> dependents;
  std::vector<std::function<void()>> watchers;  // Peeked values last until they have run.
  std::vector<std::pair<int, std::shared_ptr<Details>>> details;  // By worker.

  std::uint64_t span = 0;  // In the trace, if there is one.
  TimePoint deadline;
  Scheduler::TimerId timer = 0;  // For a deadline of its own.
  bool uses_link = false;        // Between the client and its worker.
  bool fetches = false;          // Its one output is not kept on the worker.
  bool has_effect = false;
  bool observed = false;
};

// Where references go when they are dropped, on any thread and under any lock.
class DeferredReleases {
 public:
  struct Release {
    int worker;
    std::uint64_t generation;
    HandleId handle;
  };

  // `wake` is called when the first release comes after Rest. It must not block.
  explicit DeferredReleases(std::function<void()> wake) : wake_(std::move(wake)) {}

  void Add(const Release& release);
  std::vector<Release> Collect();
  bool empty() const { return !any_.load(std::memory_order_relaxed); }
  // Returns false, and does nothing, if there are releases.
  bool Rest();
  void Close();
  bool closed();

 private:
  const std::uint32_t fork_depth_ = fork_depth.load(std::memory_order_relaxed);
  std::atomic<bool> any_{false};  // Publishes nothing.
  Mutex mutex_;
  std::function<void()> wake_ PLAIT_GUARDED_BY(mutex_);
  std::vector<Release> releases_ PLAIT_GUARDED_BY(mutex_);
  bool woken_ PLAIT_GUARDED_BY(mutex_) = false;
};

struct Ref;
using RefPtr = std::shared_ptr<Ref>;
using Refs = std::vector<RefPtr>;

// One output. Any thread may read all but the last two fields, and drop it.
struct Ref {
  // A copy on another worker.
  struct Mirror {
    RefPtr copy;
    std::uint64_t epoch;  // Of the cluster's membership.
  };

  ~Ref() {
    if (releases) releases->Add(place);
  }

  OpPtr op;
  int output = 0;
  Spec spec;
  DeferredReleases::Release place = {-1, 0, {}};
  std::shared_ptr<DeferredReleases> releases;  // Null if no worker has heard of it.
  std::vector<Mirror> mirrors;
  // Of an upload or a copy: they count against back-pressure again until its first use has ended.
  std::size_t unused_bytes = 0;
};

}  // namespace plait::eager
