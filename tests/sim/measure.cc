#include "sim/measure.h"

#include <algorithm>

#include "base/try.h"
#include "collective/calls.h"

namespace plait::sim {
namespace {

Status AllReduce(Cluster& cluster, std::size_t count) {
  const int size = cluster.size();
  std::vector<std::vector<int>> tensors(size);
  const CallOptions options;
  std::vector<Future<>> calls;
  const auto ended = std::make_shared<int>(0);
  for (int rank = 0; rank < size; ++rank) {
    tensors[rank].assign(count, rank);
    const Tensor own = Tensor::Of(tensors[rank]);
    calls.push_back(
        cluster.node(rank).Start(Calls{rank, size, options}.AllReduce(own, own, ReduceOp::kSum)));
    calls.back().OnReady([ended](const Status& /*status*/) { ++*ended; });
  }
  cluster.world().RunUntil([&] { return *ended == size; }, 2 * kDeadline);
  for (int rank = 0; rank < size; ++rank) {
    PLAIT_RETURN_IF_ERROR(calls[rank].Wait());
    if (std::cmp_not_equal(std::ranges::count(tensors[rank], size * (size - 1) / 2), count)) {
      return {Code::kInternal, fmt::format("rank {} has a wrong sum", rank)};
    }
  }
  return {};
}

}  // namespace

Result<Cost> MeasureAllReduce(Cluster& cluster, std::size_t bytes) {
  PLAIT_RETURN_IF_ERROR(AllReduce(cluster, bytes / sizeof(int)));
  // Heartbeats come once a second, so the call begins just after some.
  World& world = cluster.world();
  const Duration past = world.now().time_since_epoch() % std::chrono::seconds(1);
  world.RunUntil([] { return false; }, std::chrono::milliseconds(1010) - past);
  for (int rank = 0; rank < cluster.size(); ++rank) cluster.node(rank).host().sent = {};
  const TimePoint began = world.now();
  PLAIT_RETURN_IF_ERROR(AllReduce(cluster, bytes / sizeof(int)));
  Cost cost = {world.now() - began};
  std::map<int, std::size_t> from_host;
  for (int rank = 0; rank < cluster.size(); ++rank) {
    const Host& host = cluster.node(rank).host();
    cost.messages = std::max(cost.messages, host.sent.writes);
    cost.bytes = std::max(cost.bytes, host.sent.bytes);
    cost.bytes_from_host =
        std::max(cost.bytes_from_host, from_host[host.machine] += host.sent.bytes_away);
    cost.links = std::max(cost.links, cluster.node(rank).executor().peers().open().size());
    cost.connections = std::max(cost.connections, host.connections());
  }
  return cost;
}

}  // namespace plait::sim
