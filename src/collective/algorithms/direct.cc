#include "collective/algorithms/direct.h"

#include <algorithm>

#include "collective/algorithms/ring.h"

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

Lane ReduceAt(int size, int rank, int owner, std::size_t count, int input_part) {
  constexpr std::uint32_t kCredit = 1;
  if (rank != owner) {
    const Step await = {.sources = {owner}, .credit = true, .receive_tag = kCredit};
    return {count, 0, input_part, kNoPart, {{.targets = {owner}}, await}};
  }
  const Step grant = {.targets = Others(size, rank), .credit = true, .send_tag = kCredit};
  return {count, 0, input_part, 0, {{.sources = InRankOrder(size, rank), .final_op = true}, grant}};
}

}  // namespace

Lanes OneShotAllReduce(int size, int rank, std::size_t count) {
  const Step share = {.targets = Others(size, rank), .lend = false};
  const Step reduce = {.sources = InRankOrder(size, rank), .final_op = true};
  return {{count, 0, 0, 0, {share, reduce}}};
}

Lanes DirectAllReduce(int size, int rank, std::size_t count, std::size_t element_bytes) {
  constexpr std::uint32_t kResult = 1;
  const std::size_t part = PartSize(count, size, element_bytes);
  Lanes lanes;
  const auto add = [&](int owner, std::vector<Step> steps) {
    const std::size_t at = owner * part;
    if (at < count) lanes.push_back({std::min(part, count - at), at, 0, 0, std::move(steps)});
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
  return {{count, 0, 0, 0, {step}}};
}

Lanes DirectReduce(int size, int rank, std::size_t count, int root) {
  return {ReduceAt(size, rank, root, count, 0)};
}

Lanes DirectReduceScatter(int rank, std::span<const std::size_t> counts) {
  const auto size = static_cast<int>(counts.size());
  Lanes lanes;
  for (int distance = 1; distance <= size; ++distance) {
    const int owner = (rank + distance) % size;
    lanes.push_back(ReduceAt(size, rank, owner, counts[owner], owner));
  }
  return lanes;
}

Lanes DirectAllGather(int rank, std::span<const std::size_t> counts) {
  const std::vector<int> others = Others(static_cast<int>(counts.size()), rank);
  Lanes lanes = {{counts[rank], 0, 0, rank, {{.targets = others}, {.sources = {kOwnInput}}}}};
  for (const int origin : others) {
    lanes.push_back({counts[origin], 0, kNoPart, origin, {{.sources = {origin}}}});
  }
  return lanes;
}

Lanes PairwiseMoves(int size, int rank, std::span<const std::size_t> inputs,
                    std::span<const std::size_t> outputs, int root) {
  const auto part_for = [&](std::span<const std::size_t> side, int peer) {
    if (std::ssize(side) == size) return peer;
    return !side.empty() && peer == root ? 0 : kNoPart;
  };
  Lanes lanes;
  for (int distance = 1; distance <= size; ++distance) {
    const int peer = (rank + distance) % size;
    const int in = part_for(inputs, peer);
    const int out = part_for(outputs, peer);
    if (peer == rank) {
      if (in != kNoPart && out != kNoPart) {
        lanes.push_back({inputs[in], 0, in, out, {{.sources = {kOwnInput}}}});
      }
      continue;
    }
    if (in != kNoPart) lanes.push_back({inputs[in], 0, in, kNoPart, {{.targets = {peer}}}});
    if (out != kNoPart) lanes.push_back({outputs[out], 0, kNoPart, out, {{.sources = {peer}}}});
  }
  return lanes;
}

}  // namespace plait
