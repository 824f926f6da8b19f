// Keeps a client's later items from filling a worker's memory while an earlier one waits.
//
// Items that are free to run do so out of order, and what they make stays until the items that wait
// have used it. Once that has taken the memory which is allowed for it, the worker is *crowded*,
// and only the oldest item runs. The client's ids order the items of all its workers alike, so the
// oldest never waits for one that is held back.
#pragma once

#include <map>
#include <set>

#include "kernels/compute.h"

namespace plait::eager {

// Lives on the worker's scheduler. It knows an item by its ticket.
class Pacer {
 public:
  // `wake` asks for a call of Advance.
  Pacer(kernels::Compute& compute, std::function<bool()> crowded, std::function<void()> wake)
      : compute_(compute), crowded_(std::move(crowded)), wake_(std::move(wake)) {}

  void SetOldest(std::uint64_t ticket) { oldest_ = ticket; }
  bool MayRun(std::uint64_t ticket) const;

  // kernels::Launch for the nodes of calls. Each device gets one at a time, so that each is judged
  // by the memory that those before it have left, but see HasRoom. The callbacks must keep this
  // alive.
  void Launch(std::shared_ptr<kernels::Job> job, std::function<void(const Status&)> done,
              kernels::Task freed);
  void Advance();
  // Lets the jobs of an item through that has been aborted, since it cannot end before they have.
  void Dismiss(std::uint64_t ticket);

 private:
  struct Waiting {
    std::shared_ptr<kernels::Job> job;
    std::function<void(const Status&)> done;
    kernels::Task freed;
  };
  // An item has at most one job for each device.
  struct Lane {
    std::map<std::uint64_t, Waiting> waiting;       // By their place in line.
    std::map<std::uint64_t, std::uint64_t> places;  // By item.
    std::set<std::uint64_t> running;                // The items whose jobs the device has.
  };

  static bool HasRoom(const Lane& lane, const kernels::Job& job);
  static std::optional<Waiting> Take(Lane& lane, std::uint64_t ticket);
  void Start(Lane& lane, Waiting next);

  kernels::Compute& compute_;
  const std::function<bool()> crowded_;
  const std::function<void()> wake_;
  std::uint64_t oldest_ = 0;
  std::map<int, Lane> lanes_;  // By device.
};

}  // namespace plait::eager
