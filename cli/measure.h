// The measuring loop of `plait bench`. The benchmark's MPI program uses it too, so that both sides
// are timed and checked in the same way.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace plait::cli {

// One collective on float32 buffers of one size. Sums are taken, and rank 0 is the root.
struct Workload {
  // How many elements the buffers need, if each rank's part has `count`. Without an output the
  // collective works in place.
  struct Shape {
    std::size_t input;
    std::size_t output;
  };
  static Shape ShapeOf(std::string_view collective, std::size_t count, int ranks) {
    if (collective == "barrier") return {0, 0};
    if (collective == "all_gather" || collective == "gather") return {count, count * ranks};
    if (collective == "reduce_scatter" || collective == "scatter") return {count * ranks, count};
    if (collective == "all_to_all") return {count * ranks, count * ranks};
    if (collective == "send_recv") return {count, count};  // Each rank sends to the next.
    return {count, 0};
  }

  // Small whole numbers, so that sums are exact in any order.
  static constexpr std::size_t kPeriod = 251;
  static float Input(int of_rank, std::size_t i) {
    return static_cast<float>((i + 7 * static_cast<std::size_t>(of_rank)) % kPeriod);
  }

  // Element `i` of one part of the result.
  float Expected(int part, std::size_t i, std::size_t count) const {
    if (collective == "broadcast") return Input(0, i);
    if (collective == "send_recv") return Input((rank + ranks - 1) % ranks, i);
    if (collective == "scatter") return Input(0, rank * count + i);
    if (collective == "gather" && rank != 0) return -1;
    if (collective.ends_with("gather")) return Input(part, i);
    if (collective == "all_to_all") return Input(part, rank * count + i);
    if (collective == "reduce" && rank != 0) return Input(rank, i);
    if (collective == "reduce_scatter") i += rank * count;
    float sum = 0;
    for (int other = 0; other < ranks; ++other) sum += Input(other, i);
    return sum;
  }

  bool Check() const {
    for (std::size_t i = 0; i < input.size(); ++i)
      input[i] = i < kPeriod ? Input(rank, i) : input[i - kPeriod];
    std::ranges::fill(output, -1.0F);
    call();
    const std::span<float> result = output.empty() ? input : output;
    const int parts = collective.ends_with("gather") || collective == "all_to_all" ? ranks : 1;
    const std::size_t count = result.size() / parts;
    const auto near = [&](float a, float b) { return std::abs(a - b) <= tolerance; };
    bool right = true;
    for (int part = 0; part < parts; ++part) {
      const std::span<const float> values = result.subspan(part * count, count);
      const std::size_t first = std::min(count, kPeriod);
      for (std::size_t i = 0; i < first; ++i) right &= near(values[i], Expected(part, i, count));
      right &= std::ranges::equal(values.subspan(first), values.first(count - first), near);
    }
    return largest(right ? 0 : 1) == 0;
  }

  std::string_view collective;
  int rank = 0;
  int ranks = 1;
  std::span<float> input;
  std::span<float> output;
  std::function<void()> call;
  std::function<void()> barrier;
  std::function<double(double)> largest;  // Over all ranks.
  float tolerance = 0;
};

struct Timing {
  double median_us;
  double p99_us;
};

// Times single calls for about `seconds`, and gives the figures of the slowest rank; or nothing, if
// a result before or after that was wrong. With `rewrite`, every rank overwrites its input and
// passes a barrier before each call, outside the timing, so that no peer has it in its cache.
inline std::optional<Timing> Measure(const Workload& work, bool rewrite, double seconds) {
  using Clock = std::chrono::steady_clock;
  const auto since = [](Clock::time_point start) {
    return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
  };
  std::vector<double> times;
  // Returns the microseconds of a round, with all that it does.
  const auto run = [&](std::size_t calls) {
    times.assign(calls, 0);
    work.barrier();
    const Clock::time_point began = Clock::now();
    for (double& time : times) {
      if (rewrite) {
        std::ranges::fill(work.input, 1.0F);
        work.barrier();
      }
      const Clock::time_point start = Clock::now();
      work.call();
      time = since(start);
    }
    return work.largest(since(began) / static_cast<double>(calls));
  };
  const auto calls_in = [](double span, double round_us, double least) {
    return static_cast<std::size_t>(std::clamp(span * 1e6 / round_us, least, 1e6));
  };

  if (!work.Check()) return std::nullopt;
  std::ranges::fill(work.input, 0.0F);  // Repeated sums of anything else would overflow.
  const double warm_round = run(calls_in(seconds / 5, run(1), 1));
  run(calls_in(seconds, warm_round, 5));
  if (!work.Check()) return std::nullopt;
  std::ranges::sort(times);
  return Timing{work.largest(times[times.size() / 2]),
                work.largest(times[times.size() * 99 / 100])};
}

}  // namespace plait::cli
