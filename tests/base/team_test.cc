#include "base/team.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace plait {
namespace {

TEST(Team, VisitsEveryByteOnce) {
  for (const int threads : {1, 2, 3, Team::kMostThreads}) {
    Team team;
    team.set_threads(threads);
    for (const std::size_t bytes : {0, 5, 131071, 131072, 196609, 524288, 524291}) {
      std::vector<char> visits(bytes);
      for (int job = 0; job < 10; ++job) {
        team.Share(bytes, [&](std::size_t at, std::size_t slice) {
          EXPECT_EQ(at % 4096, 0U);
          for (char& count : std::span(visits).subspan(at, slice)) ++count;
        });
      }
      EXPECT_EQ(std::ranges::count(visits, 10), std::ssize(visits));
    }
  }
}

// Helpers that never wake show as the test's timeout.
TEST(Team, HelpersWorkAlsoAfterTheyHaveSlept) {
  Team team;
  team.set_threads(2);
  for (int job = 0; job < 3; ++job) {
    bool helped = false;
    while (!helped) {
      team.Share(2 * Team::kSmallestSlice,
                 [&, leader = std::this_thread::get_id()](std::size_t at, std::size_t /*bytes*/) {
                   if (at == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
                   if (at > 0) helped = std::this_thread::get_id() != leader;
                 });
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  team.Disband();
  std::size_t done = 0;
  team.Share(1 << 20, [&](std::size_t /*at*/, std::size_t bytes) { done += bytes; });
  EXPECT_EQ(done, 1U << 20);
}

}  // namespace
}  // namespace plait
