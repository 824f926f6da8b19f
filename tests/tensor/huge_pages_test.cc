#include "tensor/huge_pages.h"

#include <gtest/gtest.h>
#include <malloc.h>

#include <vector>

namespace plait {
namespace {

TEST(HugePages, FreedMemoryServesTheSameSizeOnce) {
  constexpr std::size_t kBytes = 3 * kHugePage;
  auto* first = static_cast<char*>(AllocateHugePages(kBytes));
  first[kBytes - 1] = 7;
  FreeHugePages(first, kBytes);
  auto* again = static_cast<char*>(AllocateHugePages(kBytes));
  void* other = AllocateHugePages(kBytes);
  EXPECT_EQ(again[kBytes - 1], 7);
  EXPECT_NE(other, again);
  FreeHugePages(again, kBytes);
  FreeHugePages(other, kBytes);
}

TEST(HugePages, LittleIsKeptAndAnotherSizeGivesItBack) {
  constexpr std::size_t kBytes = 40 << 20;
  const auto in_use = [] { return mallinfo2().hblkhd + mallinfo2().uordblks; };
  const std::size_t before = in_use();
  const std::vector blocks = {AllocateHugePages(kBytes), AllocateHugePages(kBytes),
                              AllocateHugePages(kBytes)};
  for (void* block : blocks) FreeHugePages(block, kBytes);
  EXPECT_LT(in_use(), before + 2 * kBytes);
  FreeHugePages(AllocateHugePages(2 * kHugePage), 2 * kHugePage);
  EXPECT_LT(in_use(), before + kBytes / 2);
}

}  // namespace
}  // namespace plait
