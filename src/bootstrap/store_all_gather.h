// One round of start-up: every process sets a key in the store, and reads those of all others.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "plait/store.h"

namespace plait {

// When a blocking wait gives up.
struct Patience {
  TimePoint deadline = kNever;
  std::function<bool()> interrupted;  // May be empty.
  Duration timeout{};                 // For when the deadline starts anew.
};

struct StoreAllGather {
  static constexpr std::string_view kFirstRound = "card";
  using Take = std::function<Status(int task, const std::string& value)>;

  // Posts `own`, and hands `take` the value of every task as it appears. A task that runs out of
  // patience posts why, and the others then give up too.
  Status Run(std::string_view round, const std::string& own, const Take& take) const;
  // Both post why this task gives up, and return that. The second is for a fault of its own.
  Status GiveUp(Status why) const;
  Status CannotJoin(const Status& why) const;
  Status AwaitOthers(Status failure) const;

  Store& store;
  int task;
  int tasks;
  Patience& patience;
};

}  // namespace plait
