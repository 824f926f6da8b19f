#include "collective/direct.h"

#include <algorithm>

#include "collective/ring.h"

namespace plait {
namespace {

// Each rank starts with its successor, so that they do not all turn to rank 0 at once.
std::vector<int> Others(int size, int rank) {
  std::vector<int> ranks;
  for (int distance = 1; distance < size; ++distance) ranks.push_back((rank + distance) % size);
  return ranks;
}

std::vector<int> InRankOrder(int size, int rank) {
  std::vector<int> sources(size);
  for (int source = 0; source < size; ++source) sources[source] = source;
  sources[rank] = kOwnInput;
  return sources;
}

}  // namespace

Lanes OneShotAllReduce(int size, int rank, std::size_t count) {
  const Step share = {.targets = Others(size, rank), .lend = false};
  const Step reduce = {.sources = InRankOrder(size, rank), .final_op = true};
  return {{count, 0, 0, {share, reduce}}};
}

Lanes DirectAllReduce(int size, int rank, std::size_t count, std::size_t element_bytes) {
  constexpr std::uint32_t kResult = 1;
  const std::size_t part = PartSize(count, size, element_bytes);
  Lanes lanes;
  const auto add = [&](int owner, std::vector<Step> steps) {
    const std::size_t at = owner * part;
    if (at < count) lanes.push_back({std::min(part, count - at), at, at, std::move(steps)});
  };
  for (const int owner : Others(size, rank)) {
    add(owner, {{.targets = {owner}}, {.sources = {owner}, .receive_tag = kResult}});
  }
  add(rank, {{.sources = InRankOrder(size, rank),
              .final_op = true,
              .targets = Others(size, rank),
              .send_tag = kResult}});
  return lanes;
}

Lanes DirectBroadcast(int size, int rank, std::size_t count, int root) {
  const Step step = rank == root ? Step{.targets = Others(size, rank)} : Step{.sources = {root}};
  return {{count, 0, 0, {step}}};
}

Lanes DirectAllGather(int size, int rank, std::size_t count) {
  Lanes lanes = {
      {count, 0, rank * count, {{.targets = Others(size, rank)}, {.sources = {kOwnInput}}}}};
  for (const int origin : Others(size, rank)) {
    lanes.push_back({count, 0, origin * count, {{.sources = {origin}}}});
  }
  return lanes;
}

}  // namespace plait
