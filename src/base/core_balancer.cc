#include "base/core_balancer.h"

#include <sched.h>

#include <algorithm>

namespace plait {

void CoreBalancer::Balance(std::span<const int> cpus, int rank, TimePoint now) {
  if (now < next_look_) return;
  next_look_ = now + rest_;
  const auto others_on = [&](int cpu) { return std::ranges::count(cpus, cpu % 256); };
  const int own = sched_getcpu();
  // Of the ranks on one core only the highest hops, or they would all move together.
  if (others_on(own) == 0 || std::ranges::count(cpus.subspan(rank), own % 256) > 0) return;

  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t emptier;
  CPU_ZERO(&emptier);
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed) && others_on(cpu) < others_on(own)) CPU_SET(cpu, &emptier);
  }
  if (CPU_COUNT(&emptier) == 0 || sched_setaffinity(0, sizeof emptier, &emptier) != 0) return;
  sched_setaffinity(0, sizeof allowed, &allowed);
  rest_ = std::min<Duration>(2 * rest_, std::chrono::milliseconds(100));
}

}  // namespace plait
