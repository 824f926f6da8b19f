#include "base/yielder.h"

#include <algorithm>

namespace plait {

void Yielder::Count(TimePoint began, TimePoint ended) {
  constexpr Duration kSlowYield = std::chrono::microseconds(500);
  constexpr int kWeightOfSlow = 16;  // In quick yields.
  constexpr int kMostSuspicion = 3 * kWeightOfSlow;
  // Each try after a rest may cost a time slice, and then takes under 1% of the time.
  constexpr Duration kShortestRest = std::chrono::milliseconds(16);
  constexpr Duration kLongestRest = std::chrono::milliseconds(512);
  if (ended - began < kSlowYield) {
    suspicion_ = std::max(suspicion_ - 1, 0);
    if (suspicion_ == 0) rest_ = {};
    return;
  }
  suspicion_ = std::min(suspicion_ + kWeightOfSlow, kMostSuspicion);
  if (suspicion_ <= kMostSuspicion - kWeightOfSlow) return;
  rest_ = std::clamp(2 * rest_, kShortestRest, kLongestRest);
  rest_until_ = ended + rest_;
}

}  // namespace plait
