// The executor's part in calls that take long: reviews, warnings, deadlines, and saying where it
// is.

#include <fmt/core.h>

#include "collective/executor.h"
#include "collective/stall.h"

namespace plait {
namespace {

// How often running calls are judged anew while a peer is in trouble.
constexpr Duration kReviewPeriod = std::chrono::milliseconds(20);

auto PlaceInQueue(const Call& transfer, std::uint64_t number) {
  return std::tuple(transfer.kind, transfer.root, transfer.tag, number);
}

// Null if the queue in which this call is, or was, is empty.
Operation* FirstInQueueOf(const Operation& operation) {
  const Call& call = operation.call();
  if (!IsTransfer(call.kind)) {
    return operation.stream().calls.empty() ? nullptr : operation.stream().calls.front();
  }
  const auto& queues = operation.group().transfer_queues;
  const auto first = queues.lower_bound(PlaceInQueue(call, 0));
  return first != queues.end() && first->first <= PlaceInQueue(call, UINT64_MAX) ? first->second
                                                                                 : nullptr;
}

}  // namespace

void Executor::JoinQueue(Operation& operation) {
  if (IsTransfer(operation.call().kind)) {
    operation.group().transfer_queues[PlaceInQueue(operation.call(), operation.number())] =
        &operation;
  }
  operation.first_in_queue = FirstInQueueOf(operation) == &operation;
  if (operation.first_in_queue && operation.detached() != nullptr)
    StartClock(operation, clock_.Now());
}

void Executor::LeaveQueue(const Operation& operation) {
  if (IsTransfer(operation.call().kind)) {
    operation.group().transfer_queues.erase(PlaceInQueue(operation.call(), operation.number()));
  }
  Operation* next = operation.first_in_queue ? FirstInQueueOf(operation) : nullptr;
  if (next == nullptr) return;
  next->first_in_queue = true;
  StartClock(*next, clock_.Now());
}

void Executor::StartClock(Operation& operation, TimePoint now) {
  const CallOptions& options = *operation.call().options;
  if (!operation.first_in_queue || operation.started != kNever || options.standing) return;
  SetDeadline(operation, now, options.timeout.value_or(operation.group().timeout));
}

void Executor::SetDeadline(Operation& operation, TimePoint now, Duration timeout) {
  operation.started = std::min(operation.started, now);
  operation.timeout = timeout;
  operation.deadline = Later(now, timeout);
  next_deadline_ = std::min({next_deadline_, operation.deadline, WarningTime(operation)});
}

// A receive from any source waits for nobody in particular, as a server's does.
TimePoint Executor::WarningTime(const Operation& operation) const {
  const bool serves = IsTransfer(operation.call().kind) && operation.transfer().peer() < 0;
  return serves || operation.started <= last_warning_ ? kNever
                                                      : Later(operation.started, stall_warning_);
}

TimePoint Executor::next_timer() const {
  if (in_flight_ == 0) return kNever;
  return peers_.troubles().empty() ? next_deadline_ : std::min(next_deadline_, next_review_);
}

void Executor::RunTimers(TimePoint now) {
  if (now < next_timer()) return;
  next_review_ = now + kReviewPeriod;
  for (const PeerTable::Trouble& trouble : peers_.troubles()) {
    Link* link = peers_.link(trouble.rank);
    if (link != nullptr && trouble.link_failure.ok()) link->CheckPeer();
  }
  next_deadline_ = kNever;
  std::optional<Duration> max_age;
  ForEachCall([&](Operation& operation) {
    if (operation.running()) Fail(operation, blame_.WhileRunning(operation, now));
    if (const TimePoint due = std::min(operation.deadline, WarningTime(operation)); due > now) {
      next_deadline_ = std::min(next_deadline_, due);
    } else if (!operation.aborted()) {
      max_age = std::min(max_age.value_or(std::chrono::seconds(1)), (now - operation.started) / 10);
    }
  });
  if (!max_age || activities_asked_) return;
  activities_asked_ = now;
  node_.QueryActivities(*max_age);
}

void Executor::OnActivities(const ActivityEvent& answers) {
  const TimePoint asked = std::exchange(activities_asked_, std::nullopt).value_or(TimePoint::min());
  next_deadline_ = TimePoint::min();
  const Operation* stalled = nullptr;
  ForEachCall([&](Operation& operation) {
    if (operation.deadline <= asked) {
      Stall stall = Stall::Of(operation, answers.activities);
      Fail(operation, {Code::kDeadlineExceeded,
                       fmt::format("rank {} reached its timeout of {:g} s for {}, and {}",
                                   operation.group().rank, Seconds(operation.timeout),
                                   operation.Title(), stall.text),
                       std::move(stall.culprits)});
    } else if (WarningTime(operation) <= asked &&
               (stalled == nullptr || operation.started < stalled->started)) {
      stalled = &operation;
    }
  });
  if (stalled == nullptr || stalled->aborted()) return;
  last_warning_ = clock_.Now();
  node_.Warn(fmt::format("rank {} has waited {:g} s in {} on group \"{}\", and {}",
                         stalled->group().rank, Seconds(stall_warning_), stalled->Title(),
                         stalled->group().name, Stall::Of(*stalled, answers.activities).text));
}

void Executor::Report(bool own, Activity& activity) {
  const TimePoint now = clock_.Now();
  ForEachCall([&](const Operation& operation) { AddCall(operation, own, now, activity); });
  for (const auto& [id, group] : groups_) {
    if (group.shrinking_since != kNever && !shut_down_) {
      activity.Add(
          {fmt::format("shrink of group \"{}\"", group.name), now - group.shrinking_since});
    }
  }
  if (!own) return;
  const GroupState& world = groups_.begin()->second;
  activity.state = Activity::State::kKnown;
  activity.made = world.ordered.submitted;
  activity.last = world.LastCall();
  activity.links = DescribeLinks(peers_);
}

}  // namespace plait
