// One member's collectives: it matches messages to calls, moves the calls on, and aborts them on
// every rank when one fails.
//
// It is passive and single-threaded. It never waits and runs no callback of a user's, so the same
// code runs under ProgressEngine's threads and in the simulator.
//
// executor.cc has the way of a call that succeeds, executor_failures.cc that of one that does not,
// and executor_timers.cc what happens when one is late.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <unordered_map>
#include <vector>

#include "base/tracer.h"
#include "collective/blame.h"
#include "collective/fast_path.h"
#include "collective/operation.h"

namespace plait {

class Executor final : private Receiver {
 public:
  Executor(Node& node, const Clock& clock, std::shared_ptr<const Roster> roster, int rank,
           const Settings& settings, Tracer* tracer = nullptr);
  ~Executor();

  // Before any other member can send in it. Ids must differ from group to group.
  GroupState& AddGroup(std::uint64_t id, const std::string& name, const std::vector<int>& members,
                       Duration timeout);

  // Queues a call, or returns why it cannot be made. With `detached`, it comes out of
  // TakeFinished. Without, the caller watches its phase and calls StartClock.
  Result<Operation*> Submit(GroupState& group, const Call& call,
                            std::unique_ptr<Operation::Detached> detached);
  // Tries to end a call by way of FastPath, polling for as long as `wait` returns true. If that
  // fails the call must be submitted next, with nothing in between.
  template <typename Wait>
  bool TryFastPath(GroupState& group, Call& call, Wait wait) {
    if (in_flight_ > 0 || shut_down_ || tracer_ != nullptr || !peers_.troubles().empty() ||
        !FastPath::Fits(group, call)) {
      return false;
    }
    FastPath fast_path(group, call);
    call.signatures_sent = fast_path.Send(peers_);
    if (call.signatures_sent < group.pattern.peers.size()) return false;
    while (!fast_path.Arrived()) {
      if (PollLinks()) continue;
      FlushLinks();
      if (!wait(fast_path)) return false;
    }
    const bool ended = fast_path.Finish();
    FlushLinks();
    return ended;
  }
  // See Group::Refuse.
  Status Refuse(GroupState& group, std::string_view kind, const Status& cause,
                std::string_view key);
  // Apart from Submit so that a call that ends at once never reads the clock. It does nothing if
  // the clock runs, or the call is not yet first in its queue.
  void StartClock(Operation& operation, TimePoint now);
  // See Future::ExpireAfter.
  void SetDeadline(Operation& operation, TimePoint now, Duration timeout);

  // A name for the operation that is safe to use after it has been recycled.
  std::uint64_t Ticket(Operation& operation);
  Operation* Find(std::uint64_t ticket) const;

  void Handle(NodeEvent event);
  // Accelerators ring `bell` from any thread, and OnBell must then follow. Set it before any call.
  void SetBell(std::function<void()> bell) { bell_ = std::move(bell); }
  void OnBell();
  // Does a bounded amount of work, and returns whether there was any.
  bool Poll();
  // Due at next_timer(); harmless earlier.
  void RunTimers(TimePoint now);
  TimePoint next_timer() const;

  Operation* TakeFinished() {
    if (finished_.empty()) return nullptr;
    --detached_in_flight_;
    return finished_.Pop();
  }
  // Once it is done, and its outcome and Detached have been taken.
  void Recycle(Operation* operation);

  void Cancel(Operation& operation, std::string_view verb);
  void Abort(GroupState& group, std::string_view reason);
  // Ends the group, with the departure that gives reason to shrink it if there is one.
  void BeginShrinking(GroupState& group);
  // See Group::failure.
  Status FailureOf(const GroupState& group) const;
  // `own` says whether the activity is for this member's group, or for another of its rank's.
  void Report(bool own, Activity& activity);
  // For a member that is about to leave, and waits for its sends: tells those who do the same that
  // it will receive no more. Returns whether it still has sends in flight.
  bool DeclineOffers();
  // Aborts all calls and refuses new ones. Returns the farewell for the node.
  std::string Shutdown(std::string_view reason);
  // Destroys the links. Needs Shutdown, and no call in flight.
  void Disconnect();

  int rank() const { return rank_; }
  PeerTable& peers() { return peers_; }
  std::size_t in_flight() const { return in_flight_; }
  // Whether a rank that has gone may have left something unread in its link.
  bool has_remains() const;
  // Whether a send of this member's has ended that may not have been received.
  bool has_buffered_sends() const;
  // Until they have been taken.
  std::size_t detached_in_flight() const { return detached_in_flight_; }
  std::uint64_t finished_count() const { return finished_count_; }
  // Messages and keys that are kept for calls that are not over; for tests of leaks.
  std::size_t leftovers() const;

 private:
  void OnMessage(Message* message) override;
  Place PlaceFor(const Header& header, std::string_view key) override;

  bool PollLinks();
  void FlushLinks();
  GroupState* GroupOf(std::uint64_t id);
  Stream& StreamOf(GroupState& group, std::string_view key);
  Operation* Enqueue(GroupState& group, Stream& stream, const Call& call,
                     std::unique_ptr<Operation::Detached> detached);
  void Start(Operation& operation);
  void JoinQueue(Operation& operation);
  // After the call has left its stream.
  void LeaveQueue(const Operation& operation);
  void Run(Operation& operation);
  void Finish(Operation& operation);
  template <typename Visit>
  void ForEachCall(Visit visit);

  // A call that is late is neither warned of nor failed before the ranks have said where they are.
  TimePoint WarningTime(const Operation& operation) const;
  void OnActivities(const ActivityEvent& answers);

  // Fail is FailHere, and telling the other ranks to do the same.
  void Fail(Operation& operation, const Status& cause);
  void Fail(GroupState& group, Stream& stream, std::uint64_t from, const Status& cause);
  bool FailHere(GroupState& group, Stream& stream, std::uint64_t from, const Status& cause);
  void Announce(const GroupState& group, const Stream& stream, std::uint64_t from,
                const Status& cause);
  void OnNotice(const Notice& notice);

  Node& node_;
  const Clock& clock_;
  const std::shared_ptr<const Roster> roster_;
  const int rank_;
  const Duration stall_warning_;
  Tracer* const tracer_;
  const std::uint64_t node_id_;  // For traces.
  PeerTable peers_;
  Blame blame_;

  std::map<std::uint64_t, GroupState> groups_;
  GroupState* last_group_ = nullptr;
  int polled_peer_ = 0;

  std::function<void()> bell_;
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
  TimePoint next_review_ = TimePoint::min();
  bool shut_down_ = false;
};

template <typename Visit>
void Executor::ForEachCall(Visit visit) {
  // A visit may abort calls and forget keys, but no call leaves its stream before the next Poll.
  std::vector<Operation*> calls;
  const auto collect = [&](const Stream& stream) {
    for (std::size_t i = 0; i < stream.calls.size(); ++i) calls.push_back(stream.calls[i]);
  };
  for (const auto& [id, group] : groups_) {
    collect(group.ordered);
    for (const auto& [key, stream] : group.keyed) collect(stream);
    for (const auto& [number, stream] : group.transfers) collect(stream);
  }
  for (Operation* operation : calls) {
    if (!operation->aborted()) visit(*operation);
  }
}

}  // namespace plait
