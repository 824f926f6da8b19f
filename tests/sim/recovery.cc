#include "sim/recovery.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "collective/calls.h"

namespace plait::sim {

void Recovery::Prepare(int size, int victim, bool cut_off) {
  courses_.resize(size);
  victim_ = victim;
  cut_off_ = cut_off;
}

void Recovery::Begin(Process& process, int rank) {
  if (std::exchange(courses_[rank].begun, true)) return;
  courses_[rank].began_at = process.main().Now();
  World& world = process.main().world();
  if (rank == victim_ && cut_off_) {
    process.SetSide(1);
    world.At(world.now() + Duration(world.Draw(200'000)), [&world] { world.Cut(); });
  } else if (rank == victim_) {
    if (world.Draw(4) == 0) return process.Kill();
    world.At(world.now() + Duration(world.Draw(500'000)), [&process] { process.Kill(); });
  }
  Shrink(process, rank, process.first());
}

void Recovery::Shrink(Process& process, int rank, Runtime& old) {
  Runtime& heir = process.AddNode();
  const auto go_on = [this, &process, rank, &old, &heir](const Result<Survivors>& survivors) {
    if (!survivors.ok()) {
      old.Close(survivors.status().message());
      heir.Close("");
      return End(process, rank, survivors.status());
    }
    Course& course = courses_[rank];
    course.members.clear();
    for (const Roster::Member& member : survivors->roster->members)
      course.members.push_back(member.global_rank);
    const std::vector<int>& known = groups_.emplace(++course.shrinks, course.members).first->second;
    if (known != course.members || course.members[survivors->rank] != rank) {
      violation_ = fmt::format("rank {} shrank to [{}], and another to [{}]", rank,
                               fmt::join(course.members, " "), fmt::join(known, " "));
    }
    (void)heir.Connect(survivors->roster, survivors->rank);
    old.Close("it has shrunk the group", !survivors->dropped.empty());
    Sum(process, rank, heir);
  };
  old.Shrink(heir).OnReady([&process, go_on](const Result<Survivors>& survivors) {
    process.main().Post([go_on, survivors] { go_on(survivors); });
  });
}

void Recovery::Sum(Process& process, int rank, Runtime& node) {
  Course& course = courses_[rank];
  course.sum = {rank};
  const Tensor x = Tensor::Of(course.sum);
  const CallOptions options;
  const Calls calls = {node.group().rank, node.group().size(), options};
  node.Start(calls.AllReduce(x, x, ReduceOp::kSum))
      .OnReady([this, &process, rank, &node, &course](const Status& status) {
        process.main().Post([this, &process, rank, &node, &course, status] {
          if (!status.ok()) return Shrink(process, rank, node);
          if (course.sum[0] != std::reduce(course.members.begin(), course.members.end())) {
            violation_ = fmt::format("rank {} got a wrong sum after shrinking", rank);
          }
          // The victim is about to go, and the others will need this rank then.
          if (std::ranges::count(course.members, victim_) > 0) return Sum(process, rank, node);
          End(process, rank, {});
        });
      });
}

void Recovery::End(Process& process, int rank, Status failure) {
  courses_[rank].ended = true;
  courses_[rank].ended_at = process.main().Now();
  courses_[rank].failure = std::move(failure);
}

}  // namespace plait::sim
