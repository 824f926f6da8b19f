// Many mixed calls, some of them aborted, must leave memory and descriptors where they were.

#include <malloc.h>

#include <barrier>
#include <filesystem>
#include <random>

#include "collective/job.h"

namespace plait {
namespace {

// One call, the same on every rank that has the same `random`.
Status MixedCall(const Group& group, std::mt19937& random, const CallOptions& options) {
  const std::size_t count = random() % 400 == 0 ? 50000 : random() % 40;
  const int size = group.size();
  const int rank = group.rank();
  const auto root = static_cast<int>(random() % size);
  std::vector<int> x(count * size, rank + 1);
  std::vector<int> y(count * size);
  const Tensor in = Tensor::Of(x);
  const Tensor out = Tensor::Of(y);
  const auto check = [&](Status status, const std::vector<int>& result, int last) {
    if (status.ok() && count > 0) EXPECT_EQ(result[count - 1], last);
    return status;
  };
  const Tensor part = Tensor::Of(std::span(y).first(count));
  const int sum = size * (size + 1) / 2;
  switch (random() % 7) {
    case 0:
      return check(group.AllReduce(in, ReduceOp::kSum, options), x, sum);
    case 1:
      return check(group.AllReduceAsync(in, ReduceOp::kMax, options).Wait(), x, size);
    case 2:
      return check(group.Broadcast(in, root, options), x, root + 1);
    case 3:
      return check(group.AllToAll(in, out, options), y, 1);
    case 4:
      return check(group.ReduceScatter(in, part, ReduceOp::kSum, options), y, sum);
    case 5:
      return check(group.Scatter(in, part, root, options), y, root + 1);
    default:
      const Future<> sent = group.SendAsync(in, (rank + 1) % size);
      const Status received = group.Recv(out, (rank + size - 1) % size).status();
      return check(Combine(std::array{received, sent.Wait()}), y, (rank + size - 1) % size + 1);
  }
}

struct Usage {
  static Usage Now() {
    const auto count = [](const char* folder) {
      return std::distance(std::filesystem::directory_iterator(folder), {});
    };
    const struct mallinfo2 heap = mallinfo2();
    return {static_cast<std::int64_t>(heap.uordblks + heap.hblkhd), count("/proc/self/fd")};
  }
  std::int64_t heap_bytes;
  std::ptrdiff_t descriptors;
};

class Soak : public Jobs {};

INSTANTIATE_TEST_SUITE_P(, Soak, testing::Values(Layout{{2, 1}}, Layout{{1, 1, 1}, "tcp"}),
                         LayoutName);

// An era ends with an abort of the whole group in mid-call, and a shrink.
TEST_P(Soak, MemoryAndDescriptorsStayFlat) {
  const char* setting = std::getenv("SOAK_CALLS");
  const int calls = setting == nullptr ? 10000 : std::stoi(setting);
  constexpr int kEras = 10;
  std::vector<Usage> usage;
  std::barrier measured(Size(), [&]() noexcept { usage.push_back(Usage::Now()); });
  Run([&](const Group& world) {
    Group group = world;
    std::mt19937 random(1);
    for (int era = 0; era < kEras; ++era) {
      for (int call = 0; call < calls / kEras; ++call) {
        const CallOptions options = {.key = random() % 4 == 0 ? std::to_string(call) : ""};
        EXPECT_OK(MixedCall(group, random, options));
        if (call % 100 != 0) continue;
        std::vector<int> x(30000);
        const Future<> doomed = group.AllReduceAsync(Tensor::Of(x), ReduceOp::kSum,
                                                     {.key = "doomed " + std::to_string(call)});
        if (group.rank() == call / 100 % group.size()) doomed.Cancel();
        EXPECT_TRUE(doomed.Wait().ok() || doomed.Wait().code() == Code::kCancelled);
      }
      // By now every link is open, and all that the era has gathered is still there.
      measured.arrive_and_wait();
      std::vector<int> x(300000);
      const Future<> last = group.AllReduceAsync(Tensor::Of(x));
      if (group.rank() == era % group.size()) group.Abort("the era is over");
      (void)last.Wait();
      group = *group.Shrink();
    }
  });
  ASSERT_EQ(std::ssize(usage), kEras);
  std::cout << "heap (KiB) and descriptors after each tenth:";
  for (const Usage& then : usage)
    std::cout << ' ' << (then.heap_bytes >> 10) << '/' << then.descriptors;
  std::cout << '\n';
  // The first era's links are of other kinds. Pools hold up to a few mebibytes, by chance.
  EXPECT_EQ(usage.back().descriptors, usage[1].descriptors);
  EXPECT_LT(usage.back().heap_bytes, usage[1].heap_bytes + (8 << 20));
}

}  // namespace
}  // namespace plait
