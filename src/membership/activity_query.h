// Asking every rank what it is doing.
//
// Questions come in numbered waves. A rank that wants to know, or that hears of a wave that is new
// to it, tells all others its own activity. So ranks that ask at about the same time share a wave.
#pragma once

#include <functional>
#include <list>
#include <vector>

#include "membership/activity.h"
#include "membership/overlay.h"

namespace plait {

// Lives on the scheduler.
class ActivityQuery {
 public:
  using Done = std::function<void(std::vector<Activity>)>;

  ActivityQuery(Scheduler& scheduler, Overlay& overlay, int rank, int size,
                std::function<Activity()> own);

  // A wave that is at most `max_age` old will do. `done` runs, perhaps at once, when all have
  // answered or answers have stopped coming.
  void Take(Duration max_age, Done done);

  void OnNotice(const Notice& notice);
  void OnDeparture() { Review(); }

 private:
  struct Answer {
    std::uint64_t wave = 0;
    std::string activity;
  };
  struct PendingQuery {
    explicit PendingQuery(Scheduler& scheduler) : patience(scheduler) {}
    std::uint64_t wave = 0;
    Done done;
    int answered = 0;  // All ranks below this have.
    Timer patience;
  };
  using Askers = std::list<PendingQuery>;

  void Join(std::uint64_t wave);
  void Wait(Askers::iterator asker);
  void Review();
  void Conclude(Askers::iterator asker);

  Scheduler& scheduler_;
  Overlay& overlay_;
  const int rank_;
  const int size_;
  const std::function<Activity()> own_;
  std::uint64_t wave_ = 0;
  TimePoint wave_began_;
  std::vector<Answer> answers_;  // Each rank's latest, once there has been a wave.
  Askers askers_;
};

}  // namespace plait
