// Counts allocations by replacing operator new, which a sanitizer has done already.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

#include <cstdlib>

#include "collective/job.h"

namespace {
thread_local std::size_t allocations = 0;
thread_local std::size_t largest_allocation = 0;
}  // namespace

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  ++allocations;
  largest_allocation = std::max(largest_allocation, bytes);
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void* operator new[](std::size_t bytes, std::align_val_t alignment) {
  largest_allocation = std::max(largest_allocation, bytes);
  if (void* memory = std::aligned_alloc(static_cast<std::size_t>(alignment), bytes)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete[](void* memory, std::align_val_t /*unused*/) noexcept {
  std::free(memory);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}

namespace plait {
namespace {

// Pools grow to what timing has ever called for, so a few allocations can still come late. One a
// call would be a thousand.
TEST(BlockingCalls, AllocateNothingInSteadyState) {
  for (const char* transport : {"auto", "shm", "tcp"}) {
    RunJob({{2}, transport}, [](const Group& world) {
      std::vector<float> small(2);
      std::vector<float> large(100000);
      const auto count_allocations = [&] {
        const std::size_t before = allocations;
        for (int call = 0; call < 1000; ++call) {
          EXPECT_TRUE(world.AllReduce(Tensor::Of(call % 2 == 0 ? small : large)).ok());
        }
        return allocations - before;
      };
      EXPECT_GT(count_allocations(), 0U);
      EXPECT_LT(count_allocations(), 32U);
    });
  }
}

TEST(BlockingCalls, MakeNoCopyOfALargeStridedTensor) {
  RunJob({{1, 1}}, [](const Group& world) {
    constexpr std::int64_t kCount = 4 << 20;
    std::vector<int> x(2 * kCount);
    std::vector<int> y(2 * kCount);
    const Tensor input(x.data(), DType::kInt32, {kCount}, {8});
    const Tensor output(y.data(), DType::kInt32, {kCount}, {8});
    largest_allocation = 0;
    EXPECT_OK(world.AllReduce(input));
    EXPECT_OK(world.AllToAll(input, output));
    EXPECT_OK(world.rank() == 0 ? world.Send(input, 1) : world.Recv(output, 0).status());
    EXPECT_GE(largest_allocation, 64U << 10);
    EXPECT_LT(largest_allocation, input.bytes() / 2);
  });
}

}  // namespace
}  // namespace plait

#endif
