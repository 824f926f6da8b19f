// Finds links that get nowhere, for ranks and workers alike.
#pragma once

#include <map>

#include "base/clock.h"

namespace plait {

// Lives on the scheduler. It counts ticks, not time, which spares the peers when it is this process
// that was suspended.
class LinkWatch {
 public:
  // The links that wait for their other side, each with a count that changes when that answers.
  using Waiting = std::map<std::uint64_t, std::uint64_t>;

  // It surveys at every tick. `on_stuck` hears of each link whose count has stood for `patience`.
  LinkWatch(Scheduler& scheduler, Duration tick, Duration patience, std::function<Waiting()> survey,
            std::function<void(std::uint64_t)> on_stuck)
      : tick_(tick),
        patience_(patience),
        survey_(std::move(survey)),
        on_stuck_(std::move(on_stuck)),
        timer_(scheduler) {
    timer_.Start(tick_, [this] { Tick(); });
  }

 private:
  struct Suspect {
    std::uint64_t count = 0;
    Duration stuck{};
  };

  void Tick() {
    timer_.Start(tick_, [this] { Tick(); });
    const auto before = std::exchange(suspects_, {});
    for (const auto& [link, count] : survey_()) {
      Suspect& suspect = suspects_[link] = {count};
      const auto earlier = before.find(link);
      if (earlier == before.end() || earlier->second.count != count) continue;
      suspect.stuck = earlier->second.stuck + tick_;
      if (suspect.stuck >= patience_) on_stuck_(link);
    }
  }

  const Duration tick_;
  const Duration patience_;
  const std::function<Waiting()> survey_;
  const std::function<void(std::uint64_t)> on_stuck_;
  std::map<std::uint64_t, Suspect> suspects_;
  Timer timer_;
};

}  // namespace plait
