#include "device/bench.h"

#include <fmt/core.h>

#include <algorithm>
#include <barrier>
#include <cstring>

#include "base/try.h"
#include "collective/job.h"

namespace plait {
namespace {

using Stream = Accelerator::Stream;
using Work = std::function<Status()>;

constexpr int kRounds = 9;
constexpr double kMiB = 1 << 20;

// The median seconds of each, taken in turns after a round to warm up.
Result<std::array<double, 2>> Alternate(const std::array<Work, 2>& works, const Work& before) {
  std::array<std::vector<double>, 2> times;
  for (int round = 0; round <= kRounds; ++round) {
    for (std::size_t i = 0; i < works.size(); ++i) {
      PLAIT_RETURN_IF_ERROR(before());
      const auto start = std::chrono::steady_clock::now();
      PLAIT_RETURN_IF_ERROR(works[i]());
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      if (round > 0) times[i].push_back(time.count());
    }
  }
  for (std::vector<double>& own : times) std::ranges::sort(own);
  return std::array{times[0][kRounds / 2], times[1][kRounds / 2]};
}

Result<Tensor> Filled(Accelerator& device, std::size_t bytes, float value) {
  const std::vector<float> values(bytes / sizeof(float), value);
  PLAIT_TRY(Tensor tensor, device.Empty(DType::kFloat32, {std::ssize(values)}));
  PLAIT_RETURN_IF_ERROR(CopyAsync(Tensor::Of(values), tensor).Wait());
  return tensor;
}

Status ExpectAll(const Tensor& tensor, float value) {
  std::vector<float> values(tensor.count());
  PLAIT_RETURN_IF_ERROR(CopyAsync(tensor, Tensor::Of(values)).Wait());
  const bool right = std::ranges::all_of(values, [&](float it) { return it == value; });
  return right ? Status() : Status(Code::kInternal, "the result is wrong");
}

// A batch repeats its command, so that the wait for its end does not count.
Status BenchKernel(Accelerator& device, std::size_t bytes) {
  constexpr std::size_t kRepeats = 50;
  PLAIT_TRY(const Tensor a, Filled(device, bytes, 1));
  PLAIT_TRY(const Tensor b, Filled(device, bytes, 2));
  PLAIT_TRY(const Tensor out, Filled(device, bytes, 0));
  const auto repeated = [&](const Command& command) -> Work {
    return
        [&device, command] { return device.Run(Stream::kCompute, {{kRepeats, command}}).Wait(); };
  };
  const Work copy = repeated(command::Copy{out.data(), a.data(), bytes});
  const Work sum = repeated(
      command::Reduce{a.dtype(), ReduceOp::kSum, 1, {a.data(), b.data()}, out.data(), a.count()});
  PLAIT_TRY(const auto times, Alternate({copy, sum}, [] { return Status(); }));
  const double copying = 2e-9 * static_cast<double>(bytes * kRepeats) / times[0];
  const double summing = 3e-9 * static_cast<double>(bytes * kRepeats) / times[1];
  fmt::print("| {:g} | {:.1f} | {:.1f} | {:.0f}% |\n", static_cast<double>(bytes) / kMiB, summing,
             copying, 100 * summing / copying);
  return ExpectAll(out, 3);
}

// Each rank must at least download the tensor and upload as much, and can do both at once.
Status BenchRank(Accelerator& device, const Group& world, std::size_t bytes) {
  PLAIT_TRY(const Tensor x, Filled(device, bytes, static_cast<float>(1 + world.rank())));
  PLAIT_TRY(const Tensor out, Filled(device, bytes, 0));
  PLAIT_TRY(const std::shared_ptr<void> pinned, device.AllocatePinned(2 * bytes));
  auto* host = static_cast<std::byte*>(std::memset(pinned.get(), 0, 2 * bytes));
  const Work copies = [&] {
    const Future<> down = device.Run(Stream::kDownload, {{command::Copy{host, x.data(), bytes}}});
    const Future<> up =
        device.Run(Stream::kUpload, {{command::Copy{out.data(), host + bytes, bytes}}});
    return Combine(std::array{down.Wait(), up.Wait(), world.Barrier()});
  };
  const Work all_reduce = [&] {
    return Combine(std::array{world.AllReduce(x, out), world.Barrier()});
  };
  PLAIT_TRY(const auto times, Alternate({copies, all_reduce}, [&] { return world.Barrier(); }));
  if (world.rank() == 0) {
    fmt::print("| {:g} | {:.0f} | {:.0f} | {:.2f} |\n", static_cast<double>(bytes) / kMiB,
               times[1] * 1e6, times[0] * 1e6, times[1] / times[0]);
  }
  return ExpectAll(out, 3);
}

}  // namespace

Status BenchDevice(Accelerator& device, std::span<const std::size_t> sizes) {
  fmt::print("On {}, as medians of {} rounds in turns.\n\n", device.name(), kRounds);
  fmt::print(
      "Bytes read and written by a float32 sum, and by a copy. The target is 85% from 64 MiB "
      "up.\n\n");
  fmt::print("| MiB | sum, GB/s | copy, GB/s | share |\n| --- | --- | --- | --- |\n");
  for (const std::size_t bytes : sizes) PLAIT_RETURN_IF_ERROR(BenchKernel(device, bytes));
  fmt::print("\nTwo ranks on that one device, linked by shared memory.\n\n");
  fmt::print("| MiB | all-reduce, us | pinned copies, us | ratio |\n| --- | --- | --- | --- |\n");
  std::array<Status, 2> outcomes;
  RunJob({{1, 1}}, [&](const Group& world) {
    Status& outcome = outcomes.at(world.rank());
    for (std::size_t i = 0; i < sizes.size() && outcome.ok(); ++i)
      outcome = BenchRank(device, world, sizes[i]);
  });
  return Combine(outcomes);
}

}  // namespace plait
