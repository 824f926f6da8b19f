#include "bootstrap/store_all_gather.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <thread>
#include <vector>

#include "base/log.h"
#include "base/wire.h"
#include "base/wording.h"

namespace plait {
namespace {

using std::chrono::milliseconds;

std::string KeyOf(std::string_view round, int task) {
  return fmt::format("plait/{}/{}", round, task);
}

Status FailureOfAnother(Store& store) {
  const Result<std::optional<std::string>> posted = store.Get(Store::kFailureKey);
  return posted.ok() && *posted ? WireReader(**posted).GetStatus() : Status();
}

// Tells whether Store::kPreparingKey has changed. The first value may be from an earlier start-up.
class PreparationWatch {
 public:
  bool Changed(Store& store) {
    const Result<std::optional<std::string>> posted = store.Get(Store::kPreparingKey);
    if (!posted.ok()) return false;
    const std::string value = posted->value_or("");
    if (std::exchange(last_, value).value_or(value) == value) return false;
    if (!std::exchange(logged_, true))
      Log(LogLevel::kWarning, "waiting to start: {}", value.substr(0, value.find('\n')));
    return true;
  }

 private:
  std::optional<std::string> last_;
  bool logged_ = false;
};

}  // namespace

// The store may end with this process, so it waits until the entry is there.
Status StoreAllGather::GiveUp(Status why) const {
  bool waiting = store.Set(Store::kFailureKey, WireWriter().PutStatus(why).bytes()).ok();
  for (int poll = 0; waiting && poll < 100; ++poll) {
    const Result<std::optional<std::string>> posted = store.Get(Store::kFailureKey);
    waiting = posted.ok() && !*posted;
    std::this_thread::sleep_for(milliseconds(waiting ? 1 : 0));
  }
  return why;
}

Status StoreAllGather::CannotJoin(const Status& why) const {
  return AwaitOthers(
      GiveUp({why.code(), fmt::format("on rank {}, {}", task, why.message()), {task}}));
}

// The store may end with rank 0, and a rank that comes after that would blame it.
Status StoreAllGather::AwaitOthers(Status failure) const {
  if (task != 0 || failure.code() != Code::kResourceExhausted) return failure;
  const TimePoint end = std::min(patience.deadline, SystemClock().Now() + std::chrono::seconds(5));
  for (int other = 1; other < tasks && SystemClock().Now() < end;) {
    const Result<std::optional<std::string>> card = store.Get(KeyOf(kFirstRound, other));
    if (!card.ok() || (patience.interrupted && patience.interrupted())) break;
    const bool come = *card || std::ranges::count(failure.ranks(), other) > 0;
    come ? void(++other) : std::this_thread::sleep_for(milliseconds(5));
  }
  return failure;
}

Status StoreAllGather::Run(std::string_view round, const std::string& own, const Take& take) const {
  PLAIT_RETURN_IF_ERROR(store.Set(KeyOf(round, task), own));
  std::vector<int> missing(tasks);
  std::iota(missing.begin(), missing.end(), 0);
  Duration pause = std::chrono::microseconds(100);
  PreparationWatch preparation;
  for (int poll = 0;; ++poll) {
    // Most polls stop at the first gap, to spare a store that thousands share.
    const TimePoint now = SystemClock().Now();
    const bool thorough = now >= patience.deadline || poll % 32 == 0;
    if (thorough && round == kFirstRound && preparation.Changed(store))
      patience.deadline = Later(now, patience.timeout);
    const bool late = now >= patience.deadline;
    for (auto other = missing.begin(); other != missing.end();) {
      const Result<std::optional<std::string>> value = store.Get(KeyOf(round, *other));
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
    PLAIT_RETURN_IF_ERROR(AwaitOthers(FailureOfAnother(store)));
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
