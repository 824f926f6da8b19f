// Offers the core to other threads for as long as that pays.
//
// A rank that gets the core soon waits in turn, and hands it back. A thread that computes keeps it
// for a whole time slice, which is milliseconds, and the kernel does not say which kind is next. So
// when several yields close together have been slow, there are none for a while. The waiter sleeps
// instead, and a thread that wakes goes ahead of one that computes.
//
// Ranks compute too, and then make many small calls. So a rest is counted in waits, and grows only
// while the yields after it go on being slow.
#pragma once

#include "base/clock.h"

namespace plait {

// Not thread-safe.
class Yielder {
 public:
  // Whether to yield, or else to sleep.
  bool Pays(TimePoint now);
  // Takes note of a yield, which may be the `first` since anything moved. A later one that is quick
  // says nothing, since the kernel may have run nobody else.
  void Count(TimePoint began, TimePoint ended, bool first);

 private:
  int suspicion_ = 0;
  int rest_ = 0;  // In waits, like the next.
  int rest_left_ = 0;
  TimePoint rest_until_ = TimePoint::min();
};

}  // namespace plait
