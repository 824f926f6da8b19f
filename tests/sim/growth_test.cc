// Newcomers among deaths, freezes and cut networks.

#include <gmock/gmock.h>

#include "sim/elastic_job.h"
#include "sim/seeds.h"

namespace plait::sim {
namespace {

using testing::AnyOf;
using testing::HasSubstr;

constexpr Duration kSlowSteps = std::chrono::seconds(1);

// Steps are quick at first, and rare while timeouts pass.
void Settle(ElasticJob& job) {
  const TimePoint since = job.world().now();
  const auto settled = [&] { return job.Settled(since); };
  job.between_steps = std::chrono::microseconds(500);
  if (job.world().RunUntil(settled, std::chrono::milliseconds(20))) return;
  job.between_steps = kSlowSteps;
  EXPECT_TRUE(job.world().RunUntil(settled, 8 * kPeerTimeout));
}

class Troublemaker {
 public:
  Troublemaker(ElasticJob& job, bool only_kills) : job_(job), only_kills_(only_kills) {
    job.on_agreement = [this] {
      if (left_ == 0 || world_.Draw(3) != 0) return;
      --left_;
      StrikeWithin(Duration(world_.Draw(1) == 0 ? 300'000 : 3'000'000));
    };
  }

  void Round() {
    left_ = static_cast<int>(world_.Draw(2));
    for (std::uint64_t count = 1 + world_.Draw(2); count > 0; --count) job_.AddNewcomer();
    if (world_.Draw(2) == 0) StrikeWithin(Duration(2'000'000));
    do {
      Settle(job_);
      job_.between_steps = kSlowSteps;
    } while (!testing::Test::HasFailure() && std::exchange(struck_, false) &&
             world_.RunUntil([&] { return pending_ == 0; }, 8 * kPeerTimeout));
  }

 private:
  void After(Duration delay, std::function<void()> task) {
    ++pending_;
    struck_ = true;
    world_.At(world_.now() + delay, [this, task = std::move(task)] {
      --pending_;
      struck_ = true;
      task();
    });
  }

  void StrikeWithin(Duration most) {
    After(Duration(world_.Draw(most.count())), [this] {
      Process& victim = job_.ranks()[world_.Draw(job_.ranks().size() - 1)].process;
      const Duration lasts(
          world_.Draw((world_.Draw(1) == 0 ? kPeerTimeout / 100 : 2 * kPeerTimeout).count()));
      const std::uint64_t kind = only_kills_ || lasting_ ? 0 : world_.Draw(2);
      if (kind == 0) return victim.Kill();
      lasting_ = true;
      if (kind == 1) victim.Freeze();
      for (ElasticJob::Rank& rank : job_.ranks())
        rank.process.SetSide(static_cast<int>(world_.Draw(1)));
      if (kind == 2) world_.Cut();
      After(lasts, [this, &victim] {
        lasting_ = false;
        victim.Thaw();
        world_.Heal();
      });
    });
  }

  ElasticJob& job_;
  World& world_ = job_.world();
  const bool only_kills_;
  int left_ = 0;
  int pending_ = 0;
  bool struck_ = false;
  bool lasting_ = false;  // A freeze or a cut.
};

TEST(Growth, AllWhoLiveEndInOneGroupOrWithANamedError) {
  ForEachSeed([](std::uint64_t seed) {
    ElasticJob job(seed, 1 + static_cast<int>(seed % 4));
    const bool only_kills = job.world().Draw(1) == 0;
    Troublemaker troublemaker(job, only_kills);
    for (std::uint64_t rounds = 1 + job.world().Draw(1); rounds > 0; --rounds) troublemaker.Round();
    EXPECT_EQ(job.violation(), "");
    for (const ElasticJob::Rank& rank : job.ranks()) {
      if (rank.failure.ok()) continue;
      EXPECT_FALSE(only_kills) << rank.failure.message();
      EXPECT_THAT(rank.failure.message(),
                  AnyOf(HasSubstr("was dropped"), HasSubstr("no majority")));
    }
  });
}

TEST(Growth, AProcessWithAnotherTokenIsRefused) {
  ElasticJob job(1, 2);
  const ElasticJob::Rank& stranger = job.AddNewcomer("guess");
  job.AddNewcomer();
  Settle(job);
  EXPECT_EQ(stranger.failure.code(), Code::kMismatch);
  EXPECT_EQ(job.ranks()[0].roster->size(), 3);
}

// All whom it knew have exited by then, and none is left to tell it.
TEST(Growth, ARankThatWakesAfterAllOthersWereReplacedDoesNotGoOnAlone) {
  for (std::uint64_t seed = 1; seed <= 50; ++seed) {
    ElasticJob job(seed, 3);
    World& world = job.world();
    Settle(job);
    ElasticJob::Rank& sleeper = job.ranks()[seed % 3];
    sleeper.process.SetSide(1);
    sleeper.process.Freeze();
    world.Cut();
    job.between_steps = kSlowSteps;
    world.RunUntil([] { return false; }, 2 * kPeerTimeout);
    const ElasticJob::Rank& heir = job.AddNewcomer();
    ASSERT_TRUE(world.RunUntil([&] { return heir.summed_at > TimePoint::min(); }, kDeadline));
    for (ElasticJob::Rank& rank : job.ranks()) {
      if (&rank != &sleeper && &rank != &heir) rank.process.Kill();
    }
    world.RunUntil([] { return false; }, kPeerTimeout);
    world.Heal();
    sleeper.process.Thaw();
    Settle(job);
    ASSERT_EQ(job.violation(), "") << seed;
    EXPECT_TRUE(heir.alive());
    EXPECT_THAT(sleeper.failure.message(), HasSubstr("no majority"));
  }
}

}  // namespace
}  // namespace plait::sim
