// The first two pieces of work in remote_work.py, from C++.

#include <fmt/core.h>
#include <plait/rpc.h>

#include <algorithm>

namespace {

// Gives false if a result is wrong.
bool Measure(const plait::Cluster& cluster, const char* name, int length, int runs) {
  const plait::Handle zero = cluster.Run("cast", {0}, {{"dtype", plait::DType::kFloat32}});
  std::vector<double> times;
  for (int run = 0; run < runs; ++run) {
    const auto began = std::chrono::steady_clock::now();
    plait::Handle x = zero;
    for (int i = 0; i < length; ++i) x = cluster.Run("add", {x, 1.0});
    const plait::Result<plait::Tensor> sum = x.Fetch().Wait();
    if (!sum.ok() || sum->elements<float>()[0] != static_cast<float>(length)) return false;
    times.push_back(
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - began)
            .count());
  }
  std::ranges::sort(times);
  fmt::print("{{\"work\": \"{}\", \"median_us\": {}}}\n", name, times[times.size() / 2] / length);
  return true;
}

}  // namespace

int main() {
  const plait::Result<plait::Cluster> cluster = plait::StartLocalCluster({{"worker", 1}});
  return cluster.ok() && Measure(*cluster, "an op and its value", 1, 5000) &&
                 Measure(*cluster, "an op of a chain", 10'000, 15)
             ? 0
             : 1;
}
