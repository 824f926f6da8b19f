// Spreads the ranks of a small job evenly over the cores.
//
// Ranks that wait for each other by yielding never sleep, so the kernel gets no wake-up at which to
// place them, and its periodic balancing leaves two on one core for hundreds of milliseconds. A
// rank that finds its core fuller than another therefore hops there. Its affinity stays as it was.
#pragma once

#include <span>

#include "base/clock.h"

namespace plait {

class CoreBalancer {
 public:
  // `cpus` has the CPU on which each rank was last seen, modulo 256, or -1.
  void Balance(std::span<const int> cpus, int rank, TimePoint now);

 private:
  TimePoint next_look_;
  // Doubles with every hop, in case something else keeps moving the ranks back.
  Duration rest_ = std::chrono::milliseconds(1);
};

}  // namespace plait
