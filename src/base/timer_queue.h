// The timers of a scheduler.
#pragma once

#include <map>
#include <unordered_map>

#include "base/clock.h"

namespace plait {

class TimerQueue {
 public:
  Scheduler::TimerId Add(TimePoint due, std::function<void()> task) {
    tasks_.emplace(std::pair(due, ++last_), std::move(task));
    due_.emplace(last_, due);
    return last_;
  }
  void Cancel(Scheduler::TimerId timer) {
    if (const auto entry = due_.extract(timer)) tasks_.erase({entry.mapped(), timer});
  }
  TimePoint next_due() const { return tasks_.empty() ? kNever : tasks_.begin()->first.first; }
  void RunDue(TimePoint now) {
    while (next_due() <= now) {
      const auto timer = tasks_.extract(tasks_.begin());
      due_.erase(timer.key().second);
      timer.mapped()();
    }
  }

 private:
  Scheduler::TimerId last_ = 0;
  std::map<std::pair<TimePoint, Scheduler::TimerId>, std::function<void()>> tasks_;
  std::unordered_map<Scheduler::TimerId, TimePoint> due_;
};

}  // namespace plait
