// The executor's part in calls that take long: reviews, warnings, deadlines, and saying where it
// is.

#include <fmt/core.h>

#include "collective/diagnostics/stall.h"
#include "collective/engine/executor.h"

namespace plait {
namespace {

// How often running calls are judged anew while a peer is in trouble.
constexpr Duration kReviewPeriod = std::chrono::milliseconds(20);
// How long a send waits for room in its link before the receiver is asked to make some.
constexpr Duration kBlockedTime = std::chrono::milliseconds(2);
// How long a call may wait for a rank that is shrinking another group, whose other threads may yet
// make the call.
constexpr Duration kShrinkRequestTime = std::chrono::milliseconds(500);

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
  next_deadline_ = std::min(
      {next_deadline_, operation.deadline, WarningTime(operation), ShrinkRequestTime(operation)});
}

void Executor::NoteAwaited(const Operation& operation) {
  std::uint64_t& awaited = operation.stream().awaited;
  if (awaited > operation.number()) return;
  awaited = operation.number() + 1;
  if (!shrink_requests_.empty()) next_deadline_ = TimePoint::min();
}

void Executor::PlanReview(Operation& operation) {
  const TimePoint now = clock_.Now();
  if (operation.blocked() && operation.blocked_since == kNever) {
    operation.blocked_since = now;
    next_review_ = std::min(next_review_, now + kBlockedTime);
  }
  if (operation.group().troubles.empty()) return;
  next_review_ = std::min(next_review_, now + kReviewPeriod);
  Fail(operation, blame_.WhileRunning(operation, now));
}

// A receive from any source waits for nobody in particular, as a server's does.
TimePoint Executor::WarningTime(const Operation& operation) const {
  const bool serves = IsTransfer(operation.call().kind) && operation.transfer().peer() < 0;
  return serves || operation.started <= last_warning_ ? kNever
                                                      : Later(operation.started, stall_warning_);
}

// A program may wait for a future in ways that are not seen here. That is assumed of a collective
// once a rank has gone.
TimePoint Executor::ShrinkRequestTime(const Operation& operation) const {
  if (shrink_requests_.empty()) return kNever;
  const auto for_a_loss = [](const auto& entry) {
    return entry.second.code() == Code::kPeerFailed;
  };
  const bool awaited =
      operation.number() < operation.stream().awaited ||
      (!IsTransfer(operation.call().kind) && std::ranges::any_of(shrink_requests_, for_a_loss));
  return awaited ? Later(std::max(operation.started, shrink_request_checked_), kShrinkRequestTime)
                 : kNever;
}

// A rank that shrinks a group waits for this one, which must not wait for that rank in turn.
Status Executor::CheckShrinkRequest(const Operation& operation,
                                    std::span<const Activity> activities) const {
  const GroupState& group = operation.group();
  for (const auto& [request, cause] : shrink_requests_) {
    const int job_rank = request.second;
    const int rank = group.rank_of[job_rank];
    if (rank < 0) continue;
    const bool waits_for_it =
        operation.phase() == Operation::Phase::kMatching
            ? operation.transfer().peer() == rank || operation.transfer().peer() < 0
            : operation.phase() == Operation::Phase::kExchanging &&
                  HasNotMade(activities[job_rank], operation);
    if (!waits_for_it) continue;
    return {cause.code(),
            fmt::format("{} has not made the call, and waits for this rank to shrink {}",
                        group.Describe(rank), cause.message()),
            {rank}};
  }
  return {};
}

TimePoint Executor::next_timer() const {
  return in_flight_ == 0 ? kNever : std::min(next_deadline_, next_review_);
}

void Executor::RunTimers(TimePoint now) {
  if (now < next_timer()) return;
  peers_.CheckDeparted();
  next_deadline_ = next_review_ = kNever;
  std::optional<Duration> max_age;
  ForEachCall(nullptr, [&](Operation& operation) {
    if (operation.running()) PlanReview(operation);
    if (operation.blocked()) {
      const bool long_enough = now - operation.blocked_since >= kBlockedTime;
      if (long_enough) control_.AskToDrain(operation.group().members[operation.transfer().peer()]);
      next_review_ = std::min(next_review_, now + (long_enough ? kReviewPeriod : kBlockedTime));
    }
    const TimePoint request = ShrinkRequestTime(operation);
    if (request <= now) max_age = Duration();
    if (const TimePoint due = std::min({operation.deadline, WarningTime(operation), request});
        due > now) {
      next_deadline_ = std::min(next_deadline_, due);
    } else if (!operation.aborted()) {
      max_age = std::min(max_age.value_or(std::chrono::seconds(1)), (now - operation.started) / 10);
    }
  });
  if (!max_age || activities_asked_) return;
  activities_asked_ = now;
  control_.QueryActivities(*max_age);
}

void Executor::OnActivities(const ActivityEvent& answers) {
  const TimePoint asked = std::exchange(activities_asked_, std::nullopt).value_or(TimePoint::min());
  next_deadline_ = TimePoint::min();
  const Operation* stalled = nullptr;
  bool request_checked = false;
  ForEachCall(nullptr, [&](Operation& operation) {
    if (ShrinkRequestTime(operation) <= asked) {
      request_checked = true;
      Fail(operation, CheckShrinkRequest(operation, answers.activities));
      if (operation.aborted()) return;
    }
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
  if (request_checked) shrink_request_checked_ = clock_.Now();
  if (stalled == nullptr || stalled->aborted()) return;
  last_warning_ = clock_.Now();
  control_.Warn(fmt::format("rank {} has waited {:g} s in {} on group \"{}\", and {}",
                            stalled->group().rank, Seconds(stall_warning_), stalled->Title(),
                            stalled->group().name, Stall::Of(*stalled, answers.activities).text));
}

void Executor::Report(bool own, Activity& activity) {
  const TimePoint now = clock_.Now();
  ForEachCall(nullptr, [&](const Operation& operation) { AddCall(operation, own, now, activity); });
  std::vector<const GroupState*> groups;
  for (const auto& [id, group] : groups_.all()) {
    if (group->closed) continue;
    groups.push_back(group.get());
    if (group->shrinking_since == kNever) continue;
    activity.Add({.title = fmt::format("shrink of group \"{}\"", group->name),
                  .age = now - group->shrinking_since});
  }
  if (!own) return;
  activity.state = Activity::State::kKnown;
  std::ranges::sort(groups, std::greater(), &GroupState::last_used);
  groups.resize(std::min(groups.size(), Activity::kMostGroups));
  for (const GroupState* group : groups)
    activity.groups.push_back({group->id, group->ordered.submitted});
  activity.last =
      groups.empty() ? Activity::CallSummary{"closing its groups"}
                     : Activity::CallSummary{groups[0]->LastCall(), groups[0]->id, groups[0]->name};
  activity.links = DescribeLinks(peers_);
}

}  // namespace plait
