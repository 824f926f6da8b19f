// The work for the threads of the pool, and how many of them may run at once.
#pragma once

#include <array>

#include "base/clock.h"
#include "base/fifo.h"
#include "calls/envelope.h"

namespace plait::calls {

// Each has its own share of threads, so that a result is never stuck behind requests that need it.
enum class Lane : std::uint8_t { kOwn, kRequests };

struct Work {
  enum class Kind : std::uint8_t {
    kRequest,
    kResult,    // The call `number` has one, unless a waiter has taken it by now.
    kReturned,  // The loan `number` is over.
    kFreed,     // Nobody holds the envelope's subject any more.
    kLost,      // The worker `from` is.
  };

  Kind kind = Kind::kRequest;
  std::uint64_t number = 0;  // For a request: what to reply to, or 0.
  PeerId from = 0;
  Envelope envelope;
  bool needs_thread = false;  // The pool has no other that is idle.
};

// For one thread at a time.
class WorkQueue {
 public:
  // So many threads may wait in calls of their own, beyond the limit.
  static constexpr int kMostPaused = 256;

  explicit WorkQueue(int limit) : limit_(limit) {}

  void Push(Lane lane, Work work);
  // How many could be taken now.
  std::size_t Runnable() const { return RunnableIn(lanes_[0]) + RunnableIn(lanes_[1]); }
  std::optional<Work> Take(Lane& lane);
  void End(Lane lane);
  // Work has begun (1) or ceased (-1) to wait for another worker.
  void Pause(Lane lane, int change) { At(lane).paused += change; }

  // Threads may also wait in ways that cannot be seen from here, as on a lock that a queued request
  // would open. So the limit doubles when for a second nothing has ended and no CPU was used.
  // Returns whether it has.
  bool GrowIfStuck(TimePoint now);
  TimePoint next_check() const { return next_check_; }

  int running() const { return lanes_[0].running + lanes_[1].running; }
  std::size_t queued(Lane lane) const { return lanes_[static_cast<int>(lane)].queue.size(); }
  bool Idle(Lane lane) const {
    return queued(lane) == 0 && lanes_[static_cast<int>(lane)].running == 0;
  }

 private:
  struct State {
    Fifo<Work> queue;
    int running = 0;
    int paused = 0;           // Among those.
    int extra = 0;            // On top of the limit, until the queue is empty.
    std::uint64_t ended = 0;  // Since the last check.
  };

  State& At(Lane lane) { return lanes_[static_cast<int>(lane)]; }
  std::size_t RunnableIn(const State& lane) const {
    const int room = limit_ + lane.extra - lane.running + std::min(lane.paused, kMostPaused);
    return std::min<std::size_t>(lane.queue.size(), std::max(room, 0));
  }
  void CheckLater(TimePoint now);

  const int limit_;
  std::array<State, 2> lanes_;
  TimePoint next_check_ = kNever;
  std::clock_t cpu_time_ = 0;  // At the last check.
  bool has_warned_ = false;
};

}  // namespace plait::calls
