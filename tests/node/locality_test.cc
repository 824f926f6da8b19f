#include "node/locality.h"

#include <gtest/gtest.h>

#include <cstdlib>

namespace plait {
namespace {

#ifdef PLAIT_HAS_HWLOC
TEST(Locality, IsWhatEnclosesAllTheCpus) {
  setenv("HWLOC_SYNTHETIC", "package:2 [numa] l3:2 core:2 pu:2", 1);
  const auto of = [](unsigned mask) {
    return LocalityOf(std::string{static_cast<char>(mask), static_cast<char>(mask >> 8)});
  };
  EXPECT_EQ(of(0x0001), (Locality{0, 0}));
  EXPECT_EQ(of(0x00c0), (Locality{0, 1}));
  EXPECT_EQ(of(0xf000), (Locality{1, 3}));
  EXPECT_EQ(of(0x1100), (Locality{1, -1}));
  EXPECT_EQ(of(0x0180), Locality());
  unsetenv("HWLOC_SYNTHETIC");
}
#endif

TEST(Locality, IsUnknownWithoutCpus) { EXPECT_EQ(LocalityOf(""), Locality()); }

}  // namespace
}  // namespace plait
