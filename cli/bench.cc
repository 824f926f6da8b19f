#include "bench.h"

#include <fmt/core.h>

#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "base/number.h"
#include "base/scratch.h"
#include "measure.h"
#include "node/settings.h"
#include "plait/plait.h"

namespace plait::cli {
namespace {

Result<std::size_t> ParseSize(std::string_view text) {
  constexpr std::size_t kLargest = std::size_t{64} << 30;
  const std::optional<std::uint64_t> bytes = ParseBytes(text);
  if (bytes && *bytes <= kLargest && *bytes % sizeof(float) == 0) return *bytes;
  return Status(
      Code::kInvalidArgument,
      fmt::format("the size \"{}\" must be a multiple of 4 bytes up to 64G, like 8, 4K or 1M",
                  text));
}

Result<Tensor> Allocate(std::size_t count, bool mapped) {
  const Dims shape = {static_cast<std::int64_t>(count)};
  if (mapped) return Tensor::Empty(DType::kFloat32, shape);
  const auto memory = std::make_shared<Scratch>();
  try {
    return Tensor(memory->Reserve(count * sizeof(float)), DType::kFloat32, shape, {}, memory);
  } catch (const std::bad_alloc&) {
    return Status(Code::kResourceExhausted, fmt::format("cannot allocate {} floats", count));
  }
}

Result<Timing> Time(const Group& world, const BenchOptions& options, const std::string& name,
                    std::size_t bytes) {
  const Workload::Shape shape = Workload::ShapeOf(name, bytes / sizeof(float), world.size());
  const Result<Tensor> input = Allocate(shape.input, options.mapped);
  if (!input.ok()) return input.status();
  const Result<Tensor> output = Allocate(shape.output, options.mapped);
  if (!output.ok()) return output.status();

  // After a failure every call fails at once, so the loop may as well run to its end.
  Status failure;
  const auto check = [&](Status status) {
    if (!status.ok() && failure.ok()) failure = std::move(status);
  };
  const CallOptions how = {.algorithm = *ParseAlgorithm(options.algorithm),
                           .compress = *ParseCompression(options.compress)};
  Workload work = {name, world.rank(), world.size(), input->elements<float>(),
                   output->elements<float>()};
  if (how.compress != Compression::kNone)
    work.tolerance = static_cast<float>(world.size() * Workload::kPeriod) / 64;
  work.barrier = [&] { check(world.Barrier()); };
  work.largest = [&](double value) {
    check(world.AllReduce(Tensor(&value, DType::kFloat64, {}), ReduceOp::kMax));
    return value;
  };
  work.call = [&] { check(world.Barrier(how)); };
  if (name == "all_reduce")
    work.call = [&] { check(world.AllReduce(*input, ReduceOp::kSum, how)); };
  if (name == "broadcast") work.call = [&] { check(world.Broadcast(*input, 0, how)); };
  const Parts inputs = *input;
  const Parts outputs = *output;
  if (name == "all_gather") work.call = [&] { check(world.AllGather(*input, outputs, how)); };
  if (name == "reduce") work.call = [&] { check(world.Reduce(*input, 0, ReduceOp::kSum, how)); };
  if (name == "reduce_scatter")
    work.call = [&] { check(world.ReduceScatter(inputs, *output, ReduceOp::kSum, how)); };
  if (name == "gather") work.call = [&] { check(world.Gather(*input, outputs, 0, how)); };
  if (name == "scatter") work.call = [&] { check(world.Scatter(inputs, *output, 0, how)); };
  if (name == "all_to_all") work.call = [&] { check(world.AllToAll(inputs, outputs, how)); };
  if (name == "send_recv") {
    work.call = [&] {
      const Future<> sent = world.SendAsync(*input, (work.rank + 1) % work.ranks);
      check(world.Recv(*output, (work.rank + work.ranks - 1) % work.ranks).status());
      check(sent.Wait());
    };
  }

  const std::optional<Timing> timing = Measure(work, options.rewrite, options.seconds);
  if (!failure.ok()) return failure;
  if (timing) return *timing;
  return Status(Code::kInternal, fmt::format("{} of {} bytes gave a wrong result", name, bytes));
}

void Print(const BenchOptions& options, const std::string& name, int ranks, std::size_t bytes,
           const Timing& timing) {
  if (options.json) {
    const auto rounded = [](double us) { return std::round(us * 1000) / 1000; };
    const nlohmann::ordered_json row = {{"collective", name},
                                        {"bytes", bytes},
                                        {"ranks", ranks},
                                        {"median_us", rounded(timing.median_us)},
                                        {"p99_us", rounded(timing.p99_us)}};
    fmt::print("{}\n", row.dump());
  } else {
    fmt::print("{:>12} {:>12.2f} {:>12.2f} {:>8.2f}\n", bytes, timing.median_us, timing.p99_us,
               static_cast<double>(bytes) / timing.median_us / 1000);
  }
  std::fflush(stdout);
}

Status TimeAllSizes(const Group& world, const BenchOptions& options, const std::string& name) {
  const bool prints = world.rank() == 0;
  if (prints && !options.json) {
    fmt::print("{} of float32 on {} ranks\n{:>12} {:>12} {:>12} {:>8}\n", name, world.size(),
               "bytes", "median us", "p99 us", "GB/s");
  }
  for (const std::string& size :
       name != "barrier" ? options.sizes : std::vector<std::string>{"0"}) {
    const std::size_t bytes = *ParseSize(size);
    const Result<Timing> timing = Time(world, options, name, bytes);
    if (!timing.ok()) return timing.status();
    if (prints) Print(options, name, world.size(), bytes, *timing);
  }
  return {};
}

}  // namespace

const std::vector<std::string>& BenchCollectives() {
  static const std::vector<std::string> kNames = {
      "all_reduce", "broadcast", "all_gather", "reduce",    "reduce_scatter",
      "gather",     "scatter",   "all_to_all", "send_recv", "barrier"};
  return kNames;
}

Status CheckBench(const BenchOptions& options) {
  for (const std::string& size : options.sizes) PLAIT_RETURN_IF_ERROR(ParseSize(size).status());
  PLAIT_RETURN_IF_ERROR(ParseAlgorithm(options.algorithm).status());
  const Result<Compression> compression = ParseCompression(options.compress);
  if (!compression.ok()) return compression.status();
  for (const std::string& name : options.collectives) {
    if (*compression != Compression::kNone && name != "all_reduce" && name != "reduce_scatter")
      return {Code::kInvalidArgument, "--compress applies only to all_reduce and reduce_scatter"};
  }
  return Settings::FromEnvironment().status();
}

Status RunBench(const BenchOptions& options) {
  const Result<Group> world = Init();
  if (!world.ok()) return world.status();
  for (const std::string& name : options.collectives)
    PLAIT_RETURN_IF_ERROR(TimeAllSizes(*world, options, name));
  return {};
}

}  // namespace plait::cli
