#include "base/clock.h"

#include <algorithm>

namespace plait {

const Clock& SystemClock() {
  struct Steady final : Clock {
    TimePoint Now() const override { return std::chrono::steady_clock::now(); }
  };
  static const Clock* const clock = new Steady;  // Threads may outlive static destructors.
  return *clock;
}

timespec ToTimespec(Duration duration) {
  constexpr std::int64_t kSecond = 1'000'000'000;
  const std::int64_t count = std::max<std::int64_t>(duration.count(), 0);
  return {.tv_sec = count / kSecond, .tv_nsec = count % kSecond};
}

}  // namespace plait
