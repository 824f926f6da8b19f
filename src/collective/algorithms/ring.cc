#include "collective/algorithms/ring.h"

#include <algorithm>
#include <cstdlib>

namespace plait {
namespace {

int AverageTask(const Topology& topology) {
  return topology.size / static_cast<int>(topology.task_sizes.size());
}

// `hops` is how far this rank is from the start of the field.
std::vector<Step> FieldSteps(int size, int hops, int previous, int next, std::uint32_t field) {
  const std::uint32_t pass0 = 2 * field;
  const std::uint32_t pass1 = pass0 + 1;
  const bool finishes = hops == size - 1;
  Step merge = {.final_op = finishes,
                .targets = {next},
                .receive_tag = pass0,
                .send_tag = finishes ? pass1 : pass0};
  if (hops > 0) merge.sources = {kOwnInput, previous};
  if (finishes) return {merge};

  Step spread = {.sources = {previous}, .receive_tag = pass1, .send_tag = pass1};
  if (hops != size - 2) spread.targets = {next};
  return {merge, spread};
}

}  // namespace

std::vector<int> RingOrder(const Topology& topology, int offset) {
  std::vector<int> order;
  for (const int devices : topology.task_sizes) {
    const auto first = static_cast<int>(order.size());
    const int turn = std::abs(offset % devices);
    for (int position = 0; position < devices; ++position) {
      const int device = (position + turn) % devices;
      order.push_back(first + (offset < 0 ? devices - 1 - device : device));
    }
  }
  return order;
}

int DefaultSubdivisions(const Topology& topology, std::size_t bytes) {
  const std::size_t round = (std::size_t{4} << 20) * topology.size;
  const std::size_t most = 2 * static_cast<std::size_t>(AverageTask(topology));
  return static_cast<int>(std::clamp<std::size_t>((bytes + round - 1) / round, 1, most));
}

std::vector<int> DefaultOffsets(const Topology& topology, int subdivisions) {
  const int stride = std::max(1, AverageTask(topology) / subdivisions);
  std::vector<int> offsets(subdivisions);
  for (int s = 0; s < subdivisions; ++s) offsets[s] = (s % 2 == 0 ? s : -s) * stride;
  return offsets;
}

std::size_t PartSize(std::size_t count, std::size_t parts, std::size_t element_bytes) {
  const std::size_t line = 64 / element_bytes;
  return ((count + parts - 1) / parts + line - 1) / line * line;
}

Lanes RingAllReduce(const Topology& topology, int rank, std::size_t count,
                    std::size_t element_bytes, std::span<const int> offsets) {
  const int size = topology.size;
  const std::size_t field_size = PartSize(count, size * offsets.size(), element_bytes);
  Lanes lanes;
  for (std::size_t s = 0; s < offsets.size(); ++s) {
    const std::vector<int> order = RingOrder(topology, offsets[s]);
    const auto position = static_cast<int>(std::ranges::find(order, rank) - order.begin());
    const int previous = order[(position + size - 1) % size];
    const int next = order[(position + 1) % size];
    for (int chunk = 0; chunk < size; ++chunk) {
      const auto field = static_cast<std::uint32_t>(chunk * offsets.size() + s);
      const std::size_t at = field * field_size;
      if (at >= count) break;
      const int hops = (position + size - chunk) % size;
      lanes.push_back({std::min(field_size, count - at), at, 0, 0,
                       FieldSteps(size, hops, previous, next, field)});
    }
  }
  return lanes;
}

Lanes RingAllGather(const Topology& topology, int rank, std::span<const std::size_t> counts) {
  const int size = topology.size;
  const std::vector<int> order =
      topology.hosts == 1 ? topology.RanksByLocality()[0] : RingOrder(topology, 0);
  const auto position = std::ranges::find(order, rank) - order.begin();
  const int previous = order[(position + size - 1) % size];
  const int next = order[(position + 1) % size];
  Lanes lanes;
  for (int origin = 0; origin < size; ++origin) {
    const auto tag = static_cast<std::uint32_t>(origin);
    Step step = {.receive_tag = tag, .send_tag = tag};
    if (origin != rank) step.sources = {previous};
    if (origin != next) step.targets = {next};
    lanes.push_back({counts[origin], 0, 0, origin, {step}});
    if (origin == rank) lanes.back().steps.push_back({.sources = {kOwnInput}});
  }
  return lanes;
}

}  // namespace plait
