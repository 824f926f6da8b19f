// The life of a client's ops: their parts and inputs, their deadlines, and the spread of poison.
//
// The client is the one place that sees all parts of an op. So it is here that one part's failure
// becomes that of the others, and of all that is computed from them, on whatever worker.
#pragma once

#include "graph/directory.h"
#include "remote/client/queue.h"

namespace plait::eager {

using Queues = std::vector<std::unique_ptr<Queue>>;

// Lives on the client's scheduler.
class Tracker {
 public:
  Tracker(Scheduler& scheduler, const Queues& queues,
          const std::shared_ptr<const graph::Directory>& directory, Duration timeout)
      : scheduler_(scheduler),
        queues_(queues),
        directory_(directory),
        timeout_(timeout),
        alarm_(scheduler) {}

  void Trace(Tracer* tracer, std::uint64_t context) {
    tracer_ = tracer;
    context_ = context;
  }

  // An op is made, given its inputs and parts, and then begun. No other is made in between.
  OpPtr Make(std::string name, Site site, int device = -1);
  static void Follow(const OpPtr& op, const OpPtr& input);
  // The queue must be up.
  void AddPart(const OpPtr& op, Queue& queue, Item item, std::vector<int> outputs,
               std::size_t bytes = 0);
  void Begin(const OpPtr& op, std::optional<Duration> timeout);

  // One of the things that the op waits for has succeeded.
  void Advance(const OpPtr& op);
  // The same for one that has failed. An error that is derived waits for its root.
  void Advance(const OpPtr& op, const Status& error);
  // Fails it with `error` as it is, and with a cause that is worded as this op's.
  void Poison(const OpPtr& op, const Status& error);
  void Fail(const OpPtr& op, const Status& cause) { Poison(op, Word(*op, cause)); }
  void FailIf(const std::function<bool(const Op&)>& affected, const Status& cause);

  Status OnEntry(Queue& queue, const OpPtr& op, Entry& entry);

  // Runs `watcher` when the op has settled, which may be now.
  static void Watch(const OpPtr& op, std::function<void()> watcher);
  // The same when all ops so far have.
  void WatchAll(std::function<void()> watcher);
  // The first error of an op with effects since the last call.
  Status TakeLostEffect() { return std::exchange(lost_effect_, {}); }

  // Whether a worker of the latest ops has more than its window outstanding.
  bool congested() const { return congested_; }
  void WhenRoom(std::function<void()> callback);

  // After the last op has settled.
  void Stop() { alarm_.Stop(); }

  std::uint64_t NextId() { return ++last_id_; }
  std::size_t pending() const { return live_; }
  // `what` on its device, issued there, failed: `cause`.
  Status Word(const Op& op, const Status& cause, int device = -1, int node = -1) const;

 private:
  bool Decided(Op& op);
  void Settle(const OpPtr& first, const Status& outcome);
  void ClosePart(Op::Part& part);
  void Expire(const OpPtr& op, Duration timeout);
  void CheckDeadlines();
  static bool Full(const Queue& queue) {
    return queue.load_items >= kWindowItems || queue.load_bytes >= queue.window();
  }

  Scheduler& scheduler_;
  const Queues& queues_;
  const std::shared_ptr<const graph::Directory>& directory_;
  const Duration timeout_;
  Tracer* tracer_ = nullptr;
  std::uint64_t context_ = 0;
  std::uint64_t last_id_ = 0;

  std::deque<OpPtr> begun_;  // By id: all that are pending, and some that are not.
  std::size_t live_ = 0;
  Timer alarm_;  // For the default deadline, which comes in the order of the ids.
  bool alarm_set_ = false;
  Fifo<OpPtr> settling_;  // A queue, since a chain may be very long.
  Status lost_effect_;
  bool busy_ = false;
  bool congested_ = false;
  std::vector<std::pair<Queue*, std::function<void()>>> blocked_;
  Queue* fullest_ = nullptr;
};

}  // namespace plait::eager
