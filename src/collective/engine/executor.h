// One rank's collectives, in all its groups: it matches messages to calls, moves the calls on, and
// aborts them on every rank when one fails.
//
// It is passive and single-threaded. It never waits and runs no callback of a user's, so the same
// code runs under ProgressEngine's threads and in the simulator.
//
// executor.cc has the way of a call that succeeds, executor_failures.cc that of one that does not,
// executor_timers.cc what happens when one is late, and executor_groups.cc the making and closing
// of groups and the fate of their members.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <unordered_map>
#include <vector>

#include "base/tracer.h"
#include "collective/diagnostics/blame.h"
#include "collective/engine/fast_path.h"
#include "collective/engine/group_table.h"
#include "collective/engine/operation.h"

namespace plait {

class Executor final : private Receiver {
 public:
  Executor(ControlPlane& control, const Clock& clock, std::shared_ptr<const Roster> roster,
           int rank, const Settings& settings, Tracer* tracer = nullptr);
  ~Executor();

  // The group of all the job's ranks, before any other.
  std::shared_ptr<GroupState> AddWorld(const std::string& name, Duration timeout);
  // `ranks` are the parent's, and have this one's. All of them must add the groups that have this
  // name and these ranks in one order. The first call must be a barrier.
  std::shared_ptr<GroupState> AddSubgroup(GroupState& parent, const std::string& name,
                                          std::span<const int> ranks, Duration timeout);
  // Aborts the group's calls, refuses new ones, and tells the other ranks. After the `last` group,
  // the links themselves are about to close.
  void Close(GroupState& group, std::string_view reason, bool last);
  // Needs Close, and none of its calls in flight or waiting to be taken.
  void Remove(const GroupState& group) { groups_.Remove(group); }

  // Queues a call, or returns why it cannot be made. With `detached`, it comes out of
  // TakeFinished. Without, the caller watches its phase and calls StartClock.
  Result<Operation*> Submit(GroupState& group, const Call& call,
                            std::unique_ptr<Operation::Detached> detached);
  // Tries to end a call by a fast path, for as long as `wait`, which is given that path, returns
  // true. If that fails the call must be submitted next, with nothing in between.
  template <typename Wait>
  bool TryFastPath(GroupState& group, Call& call, Wait wait);
  // See Transfer::TrySend. It reads no link, so a Poll must follow now and then.
  bool TrySend(GroupState& group, const Call& call) {
    return call.kind == Collective::kSend && Untroubled(group) &&
           Transfer::TrySend(group, call, peers_);
  }
  // See Group::Refuse.
  Status Refuse(GroupState& group, std::string_view kind, const Status& cause,
                std::string_view key);
  // Apart from Submit so that a call that ends at once never reads the clock. It does nothing if
  // the clock runs, or the call is not yet first in its queue.
  void StartClock(Operation& operation, TimePoint now);
  // See Future::ExpireAfter.
  void SetDeadline(Operation& operation, TimePoint now, Duration timeout);
  // A thread waits for the call, and so cannot come to shrink another group.
  void NoteAwaited(const Operation& operation);

  // A name for the operation that is safe to use after it has been recycled.
  std::uint64_t Ticket(Operation& operation);
  Operation* Find(std::uint64_t ticket) const;

  void Handle(JobEvent event);
  // Accelerators ring `bell` from any thread, and OnBell must then follow. Set it before any call.
  void SetBell(std::function<void()> bell) { bell_ = std::move(bell); }
  void OnBell();
  // `tell` must bring the request to Handle in this rank's other jobs, and not wait for that.
  void SetSiblings(std::function<void(const ShrinkRequest&)> tell) {
    tell_siblings_ = std::move(tell);
  }
  // Does a bounded amount of work, and returns whether there was any. If all calls in flight are
  // of one group, a `glance` looks only at that group's links. An exception would leave calls
  // running whose callers have taken back their memory.
  bool Poll(bool glance = false) noexcept;
  // Due at next_timer(); harmless earlier.
  void RunTimers(TimePoint now);
  TimePoint next_timer() const;

  Operation* TakeFinished() {
    if (finished_.empty()) return nullptr;
    --detached_in_flight_;
    return finished_.Pop();
  }
  bool has_finished() const { return !finished_.empty(); }
  // Once it is done, and its outcome and Detached have been taken.
  void Recycle(Operation* operation);

  void Cancel(Operation& operation, std::string_view verb);
  void Abort(GroupState& group, std::string_view reason);
  // Ends the group, with the fault that gives reason to shrink it if there is one, and joins
  // the agreement of its survivors.
  Future<Survivors> BeginShrinking(GroupState& group, Intent intent);
  // See Group::failure.
  static Status FailureOf(const GroupState& group);
  // `own` says whether the activity is for this job, or for another that the rank is in.
  void Report(bool own, Activity& activity);
  // For a member that is about to leave, and waits for its sends: tells those who do the same that
  // it will receive no more. Returns whether it still has sends in flight.
  bool DeclineOffers(GroupState& group);
  // Destroys the links. Needs every group closed, and no call in flight.
  void Disconnect();

  int rank() const { return rank_; }
  PeerTable& peers() { return peers_; }
  std::size_t in_flight() const { return in_flight_; }
  // Until they have been taken.
  std::size_t detached_in_flight() const { return detached_in_flight_; }
  std::uint64_t finished_count() const { return finished_count_; }
  // Messages and keys that are kept for calls that are not over; for tests of leaks.
  std::size_t leftovers() const;

 private:
  void OnMessage(Message* message) override;
  Place PlaceFor(const Header& header, std::string_view key) override;

  bool Untroubled(const GroupState& group) const {
    return !group.closed && tracer_ == nullptr && group.troubles.empty() &&
           group.ordered.failure.ok();
  }
  template <typename Path, typename Wait>
  bool Follow(const GroupState& group, Path& path, Wait wait);
  bool PollLinks(const GroupState* only);
  void FlushLinks();
  Stream& StreamOf(GroupState& group, std::string_view key);
  Operation* Enqueue(GroupState& group, Stream& stream, const Call& call,
                     std::unique_ptr<Operation::Detached> detached);
  void Start(Operation& operation);
  void JoinQueue(Operation& operation);
  // After the call has left its stream.
  void LeaveQueue(const Operation& operation);
  void Run(Operation& operation);
  void Finish(Operation& operation);
  // The calls that have not been aborted: of one group, or of all.
  template <typename Visit>
  void ForEachCall(const GroupState* only, Visit visit);

  // A call that is late is neither warned of nor failed before the ranks have said where they are.
  TimePoint WarningTime(const Operation& operation) const;
  TimePoint ShrinkRequestTime(const Operation& operation) const;
  Status CheckShrinkRequest(const Operation& operation, std::span<const Activity> activities) const;
  void OnActivities(const ActivityEvent& answers);
  // Has RunTimers look at a call again that is in trouble, or blocked.
  void PlanReview(Operation& operation);

  // All ranks are the job's. Without a group, the news goes to each that the rank is in.
  template <typename Change>
  void AddTrouble(GroupState* only, int rank, Change change);
  void OnDeparture(GroupState* only, const Departure& departure);
  void OnCutOff(GroupState* only, int rank, const Status& why);
  void OnLinkDown(int rank, const Status& why);
  void OnLinkFailure(const LinkFailure& failure);
  void ReportLinkFailure(const LinkFailure& failure);
  void OnGroupClosed(int origin, const CloseNotice& closing);
  void OnVote(const Notice& notice);
  // Makes a ShrinkRequest for a rank of the job or, if that is negative, for all.
  void RequestShrinking(const GroupState& group, int rank, const Status& cause);
  void OnShrinkRequest(const ShrinkRequest& request);
  void KeepShrinkRequest(const ShrinkRequest& request, int rank);

  // Fail is FailHere, and telling the other ranks to do the same.
  void Fail(Operation& operation, const Status& cause);
  void Fail(GroupState& group, Stream& stream, std::uint64_t from, const Status& cause);
  bool FailHere(GroupState& group, Stream& stream, std::uint64_t from, const Status& cause);
  void Announce(const GroupState& group, const Stream& stream, std::uint64_t from,
                const Status& cause);
  void OnAbort(const Notice& notice);
  void AbortForClosing(GroupState& group, std::string_view reason);

  ControlPlane& control_;
  const Clock& clock_;
  const std::shared_ptr<const Roster> roster_;
  const int rank_;
  const Duration stall_warning_;
  Tracer* const tracer_;
  const std::uint64_t job_id_;  // For traces.
  PeerTable peers_;
  Blame blame_;

  GroupTable groups_;
  const GroupState* latest_group_ = nullptr;  // Of the latest call, while it has any in flight.
  std::uint64_t uses_ = 0;
  // The causes of ShrinkRequests, by their group and their member's rank in this job.
  std::map<std::pair<decltype(ShrinkRequest::group), int>, Status> shrink_requests_;
  TimePoint shrink_request_checked_;
  int polled_peer_ = 0;

  std::function<void()> bell_;
  std::function<void(const ShrinkRequest&)> tell_siblings_;
  std::set<Operation*> on_devices_;  // Those in flight.
  Fifo<Operation*> ready_;
  Fifo<Operation*> finished_;
  std::vector<std::unique_ptr<Operation>> spare_;  // Others belong to whoever must recycle them.
  std::unordered_map<std::uint64_t, Operation*> tickets_;
  std::uint64_t last_ticket_ = 0;
  std::size_t in_flight_ = 0;
  std::size_t detached_in_flight_ = 0;
  std::uint64_t finished_count_ = 0;

  TimePoint next_deadline_ = kNever;           // No later than any call's, or than its warning.
  TimePoint last_warning_ = TimePoint::min();  // It covers all calls that were in flight.
  std::optional<TimePoint> activities_asked_;
  TimePoint next_review_ = kNever;
};

template <typename Wait>
bool Executor::TryFastPath(GroupState& group, Call& call, Wait wait) {
  if (in_flight_ > 0 || !group.has_fast_path || group.ordered.submitted == 0 ||
      !Untroubled(group) || call.kind == Collective::kSend) {
    return false;
  }
  if (call.kind == Collective::kRecv) {
    if (!FastReceive::Fits(group, peers_, call)) return false;
    FastReceive path(group, peers_, call);
    return Follow(group, path, wait);
  }
  const FastPlan* plan = group.fast_plans.Find(group, call);
  if (plan == nullptr) return false;
  group.last_used = ++uses_;
  FastCollective path(group, peers_, call, *plan);
  call.signatures_sent = path.Send();
  return call.signatures_sent == plan->flows.size() && Follow(group, path, wait);
}

template <typename Path, typename Wait>
bool Executor::Follow(const GroupState& group, Path& path, Wait wait) {
  bool flushed = false;
  for (Arrival arrival{}; (arrival = path.Look()) != Arrival::kComplete;) {
    if (arrival == Arrival::kNeedsPoll && PollLinks(&group)) {
      flushed = false;
      continue;
    }
    if (!std::exchange(flushed, true)) FlushLinks();
    if (!wait(path)) return false;
  }
  const bool ended = path.Finish();
  FlushLinks();
  return ended;
}

template <typename Visit>
void Executor::ForEachCall(const GroupState* only, Visit visit) {
  // A visit may abort calls and forget keys, but no call leaves its stream before the next Poll.
  std::vector<Operation*> calls;
  const auto collect = [&](const Stream& stream) {
    for (std::size_t i = 0; i < stream.calls.size(); ++i) calls.push_back(stream.calls[i]);
  };
  const auto collect_group = [&](const GroupState& group) {
    if (group.in_flight == 0) return;
    collect(group.ordered);
    for (const auto& [key, stream] : group.keyed) collect(stream);
    for (const auto& [number, stream] : group.transfers) collect(stream);
  };
  if (only != nullptr) {
    collect_group(*only);
  } else {
    for (const auto& [id, group] : groups_.all()) collect_group(*group);
  }
  for (Operation* operation : calls) {
    if (!operation->aborted()) visit(*operation);
  }
}

}  // namespace plait
