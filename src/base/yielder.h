// Offers the core to other threads for as long as that pays.
//
// A rank that gets the core soon waits in turn, and hands it back. A thread that computes keeps it
// for a whole time slice, which is milliseconds, and the kernel does not say which kind is next. So
// when several yields close together have been slow, there are none for a while. The waiter sleeps
// instead, and a thread that wakes goes ahead of one that computes.
#pragma once

#include "base/clock.h"

namespace plait {

// Not thread-safe.
class Yielder {
 public:
  bool Pays(TimePoint now) const { return now >= rest_until_; }
  // Takes note of a yield.
  void Count(TimePoint began, TimePoint ended);

 private:
  int suspicion_ = 0;
  Duration rest_{};
  TimePoint rest_until_ = TimePoint::min();
};

}  // namespace plait
