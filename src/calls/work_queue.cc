#include "calls/work_queue.h"

#include "base/log.h"

namespace plait::calls {

void WorkQueue::Push(Lane lane, Work work) {
  State& state = At(lane);
  state.queue.Push(std::move(work));
  if (next_check_ == kNever && RunnableIn(state) < state.queue.size())
    CheckLater(SystemClock().Now());
}

std::optional<Work> WorkQueue::Take(Lane& lane) {
  for (const Lane it : {Lane::kOwn, Lane::kRequests}) {
    if (RunnableIn(At(it)) == 0) continue;
    ++At(lane = it).running;
    return At(it).queue.Pop();
  }
  return std::nullopt;
}

void WorkQueue::End(Lane lane) {
  State& state = At(lane);
  --state.running;
  ++state.ended;
  if (state.queue.empty()) state.extra = 0;
}

void WorkQueue::CheckLater(TimePoint now) {
  next_check_ = now + std::chrono::seconds(1);
  cpu_time_ = std::clock();
  for (State& lane : lanes_) lane.ended = 0;
}

bool WorkQueue::GrowIfStuck(TimePoint now) {
  constexpr int kMostExtra = 4096;
  const bool idle = std::clock() - cpu_time_ < CLOCKS_PER_SEC / 5;
  bool grown = false;
  for (State& lane : lanes_) {
    if (!idle || lane.ended > 0 || lane.queue.empty() || RunnableIn(lane) > 0) continue;
    if (!std::exchange(has_warned_, true)) {
      Log(LogLevel::kWarning,
          "{} calls have been blocked for 1 s while {} more are queued, so more than "
          "num_worker_threads ({}) will run at once",
          lane.running, lane.queue.size(), limit_);
    }
    lane.extra = std::min(2 * std::max(lane.running, limit_) - limit_, kMostExtra);
    grown = true;
  }
  CheckLater(now);
  if (lanes_[0].queue.empty() && lanes_[1].queue.empty()) next_check_ = kNever;
  return grown;
}

}  // namespace plait::calls
