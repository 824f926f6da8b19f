// Drives three worker processes: first op by op, then with one function that spans them.

#include <plait/rpc.h>

#include <iostream>

namespace {

using plait::Symbols;
using plait::Terms;

plait::Status Run() {
  const plait::Result<plait::Cluster> cluster =
      plait::StartLocalCluster({{"worker", 2}, {"ps", 1}});
  if (!cluster.ok()) return cluster.status();
  const std::vector<float> numbers = {1, 2, 3};
  const plait::Handle x = cluster->Upload(plait::Tensor::Of(numbers), {.device = "/job:worker"});
  const plait::Handle total = cluster->Run("variable", {x}, {}, {.device = "/job:ps"});

  // Ten times: double on one worker, add one on the other, and add that to the variable.
  plait::GraphBuilder graph("grow");
  const plait::Symbol start = graph.Argument(x.spec());
  const plait::Symbol sum = graph.Argument(total.spec());
  const Symbols last = graph.While(
      [&](const Symbols& values) { return graph.Add("less", {values[0], 10}); },
      [&](const Symbols& values) {
        auto y = graph.Add("multiply", {values[1], 2}, {}, {.device = "/job:worker/task:0"});
        y = graph.Add("add", {y, 1}, {}, {.device = "/job:worker/task:1"});
        graph.Add("assign_add", {sum, y});
        return Terms{graph.Add("add", {values[0], 1}), y};
      },
      {0, start});
  const plait::Result<plait::Function> grow = graph.Finish({last[1]});
  if (!grow.ok()) return grow.status();

  const plait::Handle y = cluster->Call(*grow, {x, total}).results()[0];
  for (const plait::Handle& handle : {y, total}) {
    const plait::Result<plait::Tensor> value = handle.Fetch().Wait();
    if (!value.ok()) return value.status();
    std::cout << handle.device() << ": " << value->elements<float>()[0] << "\n";
  }
  // A mistake shows where the value is read, and names the line that made it.
  const plait::Handle wrong = cluster->Run("gather", {y, 7});
  std::cout << cluster->Run("exp", {wrong}).Fetch().Wait().status().message() << "\n";
  return {};
}

}  // namespace

int main() {
  const plait::Status status = Run();
  if (!status.ok()) std::cerr << status.ToString() << "\n";
  return status.ok() ? 0 : 1;
}
