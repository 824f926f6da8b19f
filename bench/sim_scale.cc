// Prints what an all-reduce costs in the simulator, from 16 to 4,096 ranks, beside its bounds.

#include <cmath>

#include "sim/measure.h"

int main() {
  using namespace plait::sim;  // NOLINT(google-build-using-namespace)
  const Model::Path network = kTenGigabits.between;
  fmt::print(
      "| ranks, simulated | bytes | connections | messages | bytes from a rank | from a host | its "
      "bound | time (µs) | latency bound | bandwidth bound |\n| ---: | ---: | ---: | ---: | ---: | "
      "---: | ---: | ---: | ---: | ---: |\n");
  for (int size = 16; size <= 4096; size *= 4) {
    Cluster cluster(size, kRanksOnAHost, kTenGigabits);
    if (!cluster.Join()) return 1;
    const double hosts = static_cast<double>(size) / kRanksOnAHost;
    for (const std::size_t bytes : {8, 64 << 10, 1 << 20, 16 << 20}) {
      if (bytes * size > std::size_t{4} << 30) continue;
      const plait::Result<Cost> cost = MeasureAllReduce(cluster, bytes);
      if (!cost.ok()) {
        fmt::print(stderr, "{}\n", cost.status().message());
        return 1;
      }
      const double least = 2 * (hosts - 1) / hosts * static_cast<double>(bytes);
      fmt::print("| {} | {} | {} | {} | {} | {} | {:.0f} | {:.0f} | {:.0f} | {:.0f} |\n", size,
                 bytes, cost->connections, cost->messages, cost->bytes, cost->bytes_from_host,
                 least, 1e6 * plait::Seconds(cost->time),
                 1e6 * std::log2(hosts) * plait::Seconds(network.latency),
                 1e6 * least / network.bytes_a_second);
      std::fflush(stdout);
    }
  }
}
