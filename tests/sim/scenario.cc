#include "sim/scenario.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/log.h"
#include "sim/program.h"
#include "sim/recovery.h"

namespace plait::sim {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

class Scenario {
 public:
  Scenario(std::uint64_t seed, int size, std::optional<Fault> fault)
      : cluster_(seed, size), world_(cluster_.world()), size_(size), through_(size), apart_(size) {
    fault_ = fault.value_or(world_.Draw(3) == 0 ? Fault::kNone
                                                : static_cast<Fault>(world_.Draw(kFaults - 1)));
    if (size < (fault_ == Fault::kMismatch ? 3 : 2)) fault_ = Fault::kNone;
    culprit_ = world_.Draw(3) == 0 ? 0 : static_cast<int>(world_.Draw(size - 1));
    polite_ = world_.Draw(1) == 0;
    apart_[culprit_] = true;
    cuts_ = fault_ >= Fault::kCut || (fault_ == Fault::kStall && world_.Draw(1) == 0);
    for (int more = cuts_ ? static_cast<int>(world_.Draw(size - 2)) : 0; more > 0; --more) {
      apart_[polite_ ? (culprit_ + more) % size : world_.Draw(size - 1)] = true;
    }
    // A receive from any source rightly waits on when a rank leaves, and fails when one dies.
    program_.Draw(world_, size,
                  fault_ == Fault::kNone ? polite_
                                         : fault_ < Fault::kSlow || fault_ == Fault::kAbort ||
                                               fault_ == Fault::kMismatch);
    if (fault_ == Fault::kMismatch) program_.Spoil(world_, culprit_);
    if (fault_ >= Fault::kAbort && size >= 4 && world_.Draw(1) == 0) {
      victim_ = world_.Draw(1) == 0 ? 0 : static_cast<int>(world_.Draw(size - 1));
      if (victim_ == culprit_) victim_ = (culprit_ + 1) % size;
    }
    victim_cut_off_ = victim_ >= 0 && fault_ < Fault::kLeave && polite_;
    recovery_.Prepare(size, victim_, victim_cut_off_);
  }

  Report Run() {
    if (!cluster_.Join(fault_ == Fault::kLate ? seconds(10) : kDeadline))
      return {"start-up did not end"};
    for (int rank = 0; rank < size_; ++rank) {
      const bool late = rank == culprit_ && (fault_ == Fault::kSlow || fault_ == Fault::kLate);
      const Duration delay = !late                    ? seconds(0)
                             : fault_ == Fault::kSlow ? kStallWarning + seconds(1)
                                                      : seconds(11);
      program_.Schedule(cluster_.process(rank), cluster_.node(rank).group(), delay,
                        [this, rank] { OnThrough(rank); });
    }
    struck_at_ = world_.now() + Duration(world_.Draw(world_.Draw(1) == 0 ? 500'000 : 2'000'000));
    world_.At(struck_at_, [this] { Strike(); });
    // Below the calls' deadline, which must not be what ends them.
    const auto through = [&] {
      return world_.now() >= struck_at_ && through_count_ + absent_count_ == size_;
    };
    if (!world_.RunUntil(through, kDeadline - seconds(10))) Complain(-1, "a call hangs");
    // A receive's leftovers go when the group ends, and notices take a moment to spread.
    world_.RunUntil([] { return false; }, fault_ == Fault::kStall || fault_ == Fault::kSuspend
                                              ? 2 * kPeerTimeout
                                              : milliseconds(100));
    if (fault_ >= Fault::kLate) Recover();
    for (int rank = 0; rank < size_; ++rank) Judge(rank);
    report_.trace = world_.trace();
    return report_;
  }

 private:
  void OnThrough(int rank) {
    if (Absent(rank)) return;
    through_[rank] = true;
    ++through_count_;
    Process& process = cluster_.process(rank);
    if (fault_ == Fault::kNone && world_.Draw(1) == 0)
      return polite_ ? process.first().Close("") : process.Kill();
    for (std::size_t line = 0; line < program_.lines(); ++line) {
      if (program_.attempt(rank, line).status.code() == Code::kPeerFailed)
        recovery_.Begin(process, rank);
    }
  }

  bool Absent(int rank) const { return rank == culprit_ && absent_count_ > 0; }

  void Strike() {
    Process& culprit = cluster_.process(culprit_);
    const auto after = [&](Duration least, Duration spread, std::function<void()> task) {
      world_.At(world_.now() + least + Duration(world_.Draw(spread.count())), std::move(task));
    };
    const auto thaw = [&culprit] { culprit.Thaw(); };
    const auto heal = [this] { world_.Heal(); };
    if (cuts_) {
      for (int rank = 0; rank < size_; ++rank) cluster_.process(rank).SetSide(apart_[rank] ? 1 : 0);
      world_.Cut();
      if (fault_ == Fault::kStall) after({}, kPeerTimeout - seconds(2), heal);
      if (fault_ == Fault::kFlap) after(kPeerTimeout - seconds(1), seconds(6), heal);
    } else if (fault_ == Fault::kStall) {
      culprit.Freeze();
      after({}, kPeerTimeout - seconds(2), thaw);
    } else if (fault_ == Fault::kSuspend) {
      for (int rank = 0; rank < size_; ++rank) {
        Process& process = cluster_.process(rank);
        after({}, milliseconds(1), [&process] { process.Freeze(); });
        after(kPeerTimeout + seconds(3), milliseconds(500), [&process] { process.Thaw(); });
      }
    } else if (fault_ == Fault::kAbort) {
      culprit.first().Abort("by the scenario");
    } else if (fault_ == Fault::kFreeze && polite_) {
      culprit.Freeze();
      after(kPeerTimeout + seconds(4), seconds(2), thaw);
    } else if (fault_ >= Fault::kLeave) {
      if (through_[culprit_]) --through_count_;
      absent_count_ = 1;
      if (fault_ == Fault::kLeave) culprit.first().Close("by the scenario");
      fault_ == Fault::kKill     ? culprit.Kill()
      : fault_ == Fault::kFreeze ? culprit.Freeze()
                                 : culprit.main().Kill();
    }
  }

  void Recover() {
    const auto takes_part = [&](int rank) {
      return !Absent(rank) && !cluster_.process(rank).killed();
    };
    for (int rank = 0; rank < size_; ++rank) {
      Process& process = cluster_.process(rank);
      if (takes_part(rank))
        process.main().Post([this, &process, rank] { recovery_.Begin(process, rank); });
    }
    int rank = 0;
    const auto ended = [&] {
      while (rank < size_ && (!takes_part(rank) || recovery_.course(rank).ended)) ++rank;
      return rank == size_;
    };
    if (!world_.RunUntil(ended, kDeadline)) return Complain(rank, "shrinking hangs");
    if (!recovery_.violation().empty()) return Complain(-1, recovery_.violation());
    // Who must go on is plain only if the cut stays, and no death on one side shifts the majority.
    if (fault_ == Fault::kFlap || (fault_ == Fault::kCut && victim_ >= 0)) return;

    const auto apart = std::ranges::count(apart_, true);
    const bool apart_wins = 2 * apart + (apart_[0] ? 1 : 0) > size_;
    std::vector<int> winners;
    TimePoint last_began;
    for (rank = 0; rank < size_; ++rank) {
      const bool wins = fault_ == Fault::kCut      ? apart_[rank] == apart_wins
                        : fault_ == Fault::kFreeze ? rank != culprit_ && !apart_wins
                                                   : rank != victim_;
      if (wins && takes_part(rank)) winners.push_back(rank);
      if (wins || rank == victim_)
        last_began = std::max(last_began, recovery_.course(rank).began_at);
    }
    // A second death, unlike a freeze, is known at once.
    const TimePoint due =
        std::max(last_began,
                 struck_at_ + (fault_ >= Fault::kFreeze ? kPeerTimeout + seconds(3) : seconds(0)));
    for (rank = 0; rank < size_; ++rank) {
      if (!takes_part(rank)) continue;
      const Recovery::Course& course = recovery_.course(rank);
      if (std::ranges::count(winners, rank) == 0) {
        if (course.failure.code() != Code::kPeerFailed) Complain(rank, "a minority went on");
      } else if (!course.failure.ok() || course.members != winners) {
        Complain(rank, fmt::format("shrinking gave [{}], {}", fmt::join(course.members, " "),
                                   course.failure.ToString()));
      } else if (fault_ != Fault::kCut && !victim_cut_off_ && course.ended_at > due + seconds(1)) {
        Complain(rank, "shrinking took more than a second");
      } else {
        ++report_.recoveries;
      }
    }
  }

  bool IsRight(int rank, const Program::Attempt& attempt) const {
    const Status& status = attempt.status;
    if (fault_ < Fault::kLate || status.ranks().size() != 1) return false;
    const int named = status.ranks()[0];
    if (fault_ == Fault::kLate)
      return status.code() == Code::kDeadlineExceeded && named == culprit_;
    if (fault_ == Fault::kAbort) return status.code() == Code::kCancelled && named == culprit_;
    if (fault_ == Fault::kMismatch) return status.code() == Code::kMismatch && named == culprit_;
    if (status.code() != Code::kPeerFailed) return false;
    if (fault_ == Fault::kKill &&
        attempt.ended > std::max(attempt.made, struck_at_) + milliseconds(250))
      return false;
    if (fault_ == Fault::kFlap || named == victim_) return true;
    return fault_ == Fault::kCut ? apart_[named] != apart_[rank] : named == culprit_;
  }

  void JudgeWarnings(int rank) {
    const std::vector<std::string>& warnings = cluster_.node(rank).warnings();
    const auto count = [&](std::string_view words) {
      return std::ranges::count_if(
          warnings, [&](const std::string& text) { return text.find(words) != std::string::npos; });
    };
    const std::string who = cluster_.roster().Describe(culprit_);
    std::ptrdiff_t right = 0;
    if (fault_ == Fault::kSlow && rank != culprit_) {
      right = count(fmt::format("{}: in no call, after start-up (#0)  <--", who));
      if (right != 1) Complain(rank, "there is not one warning of the slow rank");
    } else if (fault_ == Fault::kFreeze && rank != culprit_) {
      right = count(who + " has not answered");
      if (right != 1) Complain(rank, "there is not one warning of the frozen rank");
    } else if (fault_ == Fault::kStall && !cuts_) {
      right = count(who + " has not answered");
    } else if (cuts_ || victim_cut_off_) {
      return;
    }
    if (right != std::ssize(warnings)) Complain(rank, "a wrong warning: " + warnings.back());
  }

  void Judge(int rank) {
    if (Absent(rank)) return;
    for (std::size_t line = 0; line < program_.lines(); ++line) {
      const Program::Attempt& attempt = program_.attempt(rank, line);
      ++(attempt.status.ok() ? report_.successes : report_.failures);
      std::string flaw = program_.Flaw(rank, line);
      if (flaw.empty() && !attempt.status.ok() && !IsRight(rank, attempt)) {
        flaw = fmt::format("after {:g} s: {}", Seconds(attempt.ended - struck_at_),
                           attempt.status.ToString());
      }
      if (!flaw.empty()) Complain(rank, fmt::format("{} {}", program_.Name(line), flaw));
    }
    if (rank == victim_) return;
    if (cluster_.node(rank).leftovers() > 0) Complain(rank, "something is left");
    JudgeWarnings(rank);
  }

  void Complain(int rank, std::string_view what) {
    if (report_.violation.size() > 1500) return;
    report_.violation +=
        fmt::format("\nfault {} at rank {} of {}, second victim {}: on rank {}, {}",
                    static_cast<int>(fault_), culprit_, size_, victim_, rank, what);
  }

  // The nodes end first, and may still complete calls as they do.
  Program program_;
  Recovery recovery_;
  Cluster cluster_;
  World& world_;
  const int size_;
  Fault fault_ = Fault::kNone;
  int culprit_ = 0;
  int victim_ = -1;      // Is killed while the others recover.
  bool polite_ = false;  // Picks the gentler form of the fault.
  bool cuts_ = false;
  bool victim_cut_off_ = false;  // Instead of killed.
  TimePoint struck_at_;
  std::vector<bool> through_;
  std::vector<bool> apart_;  // The culprit's side of a cut.
  int through_count_ = 0;
  int absent_count_ = 0;
  Report report_;
};

}  // namespace

Report RunScenario(std::uint64_t seed, int size, std::optional<Fault> fault) {
  SetLogLevel(LogLevel::kError);
  const std::uint64_t most = seed % 2000 == 0  ? 256
                             : seed % 200 == 0 ? 48
                             : seed % 16 == 0  ? 20
                                               : 7;
  return Scenario(seed, size > 0 ? size : static_cast<int>(1 + Hash().Add(seed).value() % most),
                  fault)
      .Run();
}

}  // namespace plait::sim
