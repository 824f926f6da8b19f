#include "base/yielder.h"

#include <algorithm>

namespace plait {

bool Yielder::Pays(TimePoint now) {
  if (rest_left_ == 0 || now >= rest_until_) return true;
  --rest_left_;
  return false;
}

void Yielder::Count(TimePoint began, TimePoint ended, bool first) {
  constexpr Duration kSlowYield = std::chrono::microseconds(900);
  constexpr int kWeightOfSlow = 16;  // In waits that begin with a quick yield.
  constexpr int kMostSuspicion = 3 * kWeightOfSlow;
  constexpr int kShortestRest = 16;
  // The try after a rest may cost a time slice, which is under 1% of this.
  constexpr Duration kLongestRest = std::chrono::milliseconds(500);
  if (ended - began < kSlowYield) {
    if (first) suspicion_ = std::max(suspicion_ - 1, 0);
    if (suspicion_ == 0) rest_ = rest_left_ = 0;
    return;
  }
  suspicion_ = std::min(suspicion_ + kWeightOfSlow, kMostSuspicion);
  if (suspicion_ <= kMostSuspicion - kWeightOfSlow) return;
  // Four times what the last one was used for.
  rest_ = rest_left_ = std::max(4 * (rest_ - rest_left_), kShortestRest);
  rest_until_ = ended + kLongestRest;
}

}  // namespace plait
