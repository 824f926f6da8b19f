#include "bootstrap/store_all_gather.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <thread>
#include <vector>

#include "base/wire.h"
#include "base/wording.h"

namespace plait {
namespace {

using std::chrono::milliseconds;

constexpr const char* kFailureKey = "plait/failure";

Status FailureOfAnother(Store& store) {
  const Result<std::optional<std::string>> posted = store.Get(kFailureKey);
  return posted.ok() && *posted ? WireReader(**posted).GetStatus() : Status();
}

}  // namespace

// The store may end with this process, so it waits until the entry is there.
Status StoreAllGather::GiveUp(Status why) const {
  bool waiting = store.Set(kFailureKey, WireWriter().PutStatus(why).bytes()).ok();
  for (int poll = 0; waiting && poll < 100; ++poll) {
    const Result<std::optional<std::string>> posted = store.Get(kFailureKey);
    waiting = posted.ok() && !*posted;
    std::this_thread::sleep_for(milliseconds(waiting ? 1 : 0));
  }
  return why;
}

Status StoreAllGather::CannotJoin(const Status& why) const {
  return GiveUp({why.code(), fmt::format("on rank {}, {}", task, why.message()), {task}});
}

Status StoreAllGather::Run(std::string_view round, const std::string& own, const Take& take) const {
  const auto key = [&](int of) { return fmt::format("plait/{}/{}", round, of); };
  PLAIT_RETURN_IF_ERROR(store.Set(key(task), own));
  std::vector<int> missing(tasks);
  std::iota(missing.begin(), missing.end(), 0);
  Duration pause = std::chrono::microseconds(100);
  for (int poll = 0;; ++poll) {
    // Most polls stop at the first gap, to spare a store that thousands share.
    const bool late = SystemClock().Now() >= patience.deadline;
    const bool thorough = late || poll % 32 == 0;
    for (auto other = missing.begin(); other != missing.end();) {
      const Result<std::optional<std::string>> value = store.Get(key(*other));
      if (!value.ok() && poll > 0) {
        return value.status().WithContext(fmt::format("while waiting for {}", NameRanks(missing)));
      }
      if (!value.ok()) return value.status();
      if (*value) {
        if (*other == task && **value != own) {
          return {Code::kMismatch, fmt::format("two processes claim to be rank {}", task), {task}};
        }
        PLAIT_RETURN_IF_ERROR(take(*other, **value));
        other = missing.erase(other);
      } else if (thorough) {
        ++other;
      } else {
        break;
      }
    }
    if (missing.empty()) return {};
    PLAIT_RETURN_IF_ERROR(FailureOfAnother(store));
    if (late) {
      // Without rank 0 there may be no store, and so no news of anybody, this rank included.
      if (std::ranges::count(missing, task) > 0) missing = {0};
      return GiveUp(
          {Code::kDeadlineExceeded,
           fmt::format("{} of {} did not join before the deadline", NameRanks(missing), tasks),
           missing});
    }
    if (patience.interrupted && patience.interrupted()) {
      return GiveUp({Code::kCancelled, fmt::format("rank {} was interrupted", task), {task}});
    }
    std::this_thread::sleep_for(pause);
    pause = std::min<Duration>(pause * 5 / 4, milliseconds(20));
  }
}

}  // namespace plait
