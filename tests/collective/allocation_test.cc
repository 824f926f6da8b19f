// Counts allocations by replacing operator new, which a sanitizer has done already.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

#include <cstdlib>

#include "collective/job.h"

namespace {
thread_local std::size_t allocations = 0;
}  // namespace

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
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

}  // namespace
}  // namespace plait

#endif
