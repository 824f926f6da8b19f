#include "base/yielder.h"

#include <gtest/gtest.h>

namespace plait {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

// Of ten seconds of waiting, in which one yield in so many loses a time slice: the share that goes
// into yields at all.
double ShareOfYielding(int slow_one_in, int yields_a_wait = 1) {
  constexpr Duration kWhole = std::chrono::seconds(10);
  Yielder yielder;
  Duration yielding{};
  int yields = 0;
  for (TimePoint now; now < TimePoint() + kWhole;) {
    if (!yielder.Pays(now)) {
      now += microseconds(100);
      continue;
    }
    const Duration time = ++yields % slow_one_in == 0 ? milliseconds(4) : microseconds(2);
    yielder.Count(now, now + time, yields % yields_a_wait == 0);
    now += time;
    yielding += time;
  }
  return Seconds(yielding) / Seconds(kWhole);
}

TEST(Yielder, RestsBesideAThreadThatComputes) {
  for (const int one_in : {1, 2, 4}) EXPECT_LT(ShareOfYielding(one_in), 0.02);
  EXPECT_LT(ShareOfYielding(200, 100), 0.02);
}

TEST(Yielder, SoonYieldsAgainOnceTheRanksHaveStoppedComputing) {
  Yielder yielder;
  TimePoint now;
  for (int step = 0; step < 1000; ++step, now += milliseconds(50)) {
    if (yielder.Pays(now)) yielder.Count(now, now + milliseconds(4), true);
  }
  int sleeps = 0;
  for (int call = 0; call < 1000; ++call, now += microseconds(10)) {
    if (yielder.Pays(now))
      yielder.Count(now, now, true);
    else
      ++sleeps;
  }
  EXPECT_LT(sleeps, 50);
}

TEST(Yielder, GoesOnIfFewYieldsAreSlow) { EXPECT_GE(ShareOfYielding(20), 1); }

}  // namespace
}  // namespace plait
