#include "collective/algorithms/doubling.h"

#include <bit>

namespace plait {

Lanes DoublingAllReduce(int size, int rank, std::size_t count) {
  const auto core = static_cast<int>(std::bit_floor(static_cast<unsigned>(size)));
  if (rank >= core)
    return {{count, 0, 0, 0, {{.targets = {rank - core}}, {.sources = {rank - core}}}}};

  const bool has_guest = rank + core < size;
  std::vector<Step> steps(1);
  if (has_guest) steps.back().sources = {kOwnInput, rank + core};
  for (int bit = 1; bit < core; bit *= 2) {
    const int partner = rank ^ bit;
    const int own = steps.back().sources.empty() ? kOwnInput : kOwnOutput;
    steps.back().targets = {partner};
    steps.back().lend = false;
    steps.push_back({.sources = {rank < partner ? own : partner, rank < partner ? partner : own}});
  }
  steps.back().final_op = true;
  if (has_guest) steps.back().targets = {rank + core};
  return {{count, 0, 0, 0, std::move(steps)}};
}

}  // namespace plait
