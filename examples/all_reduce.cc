// Averages a vector across ranks, then overlaps two keyed calls.
//
//   plait run -n 3 -- build/release/tests/example_all_reduce

#include <plait/plait.h>

#include <array>
#include <cstdio>
#include <vector>

namespace {

plait::Status Run() {
  const plait::Result<plait::Group> world = plait::Init();
  if (!world.ok()) return world.status();

  std::vector<float> gradient(1000, static_cast<float>(world->rank()));
  PLAIT_RETURN_IF_ERROR(world->AllReduce(plait::Tensor::Of(gradient), plait::ReduceOp::kMean));

  // Keyed calls match in any order, and any number may be in flight.
  std::array<int, 1> highest = {world->rank()};
  std::array<double, 1> step_size = {world->rank() == 0 ? 0.25 : 0};
  const plait::Future<> reduced =
      world->AllReduceAsync(plait::Tensor::Of(highest), plait::ReduceOp::kMax, {.key = "highest"});
  const plait::Future<> shared =
      world->BroadcastAsync(plait::Tensor::Of(step_size), 0, {.key = "step size"});
  // The arrays must outlive both calls, so wait for both before looking at either outcome.
  PLAIT_RETURN_IF_ERROR(plait::Combine(std::array{reduced.Wait(), shared.Wait()}));

  std::printf("mean %g, highest rank %d, step size %g\n", gradient[0], highest[0], step_size[0]);
  return {};
}

}  // namespace

int main() {
  const plait::Status status = Run();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
