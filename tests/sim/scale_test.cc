#include <bit>

#include "sim/measure.h"
#include "status_matchers.h"

namespace plait::sim {
namespace {

TEST(Scale, ConnectionsGrowAsTheLogarithmAndEachHostSendsItsShare) {
  for (const int size : {16, 64, 256}) {
    Cluster cluster(size, kRanksOnAHost, kTenGigabits);
    ASSERT_TRUE(cluster.Join());
    const std::size_t log = std::bit_width(static_cast<unsigned>(size)) - 1;
    for (const std::size_t bytes : {8, 64 << 10, 1 << 20}) {
      const Result<Cost> cost = MeasureAllReduce(cluster, bytes);
      ASSERT_OK(cost.status());
      EXPECT_LE(cost->connections, 3 * log + 14) << size << " ranks, " << bytes << " bytes";
      EXPECT_LE(cost->bytes_from_host, 2.1 * static_cast<double>(bytes) + 48.0 * log);
    }
  }
}

}  // namespace
}  // namespace plait::sim
