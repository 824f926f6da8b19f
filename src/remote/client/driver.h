// A client in a real process: its reactor, its way to workers, and the waiting that users do.
#pragma once

#include <set>

#include "base/mutex.h"
#include "plait/table.h"
#include "remote/client/client.h"

namespace plait::eager {

// What differs between kinds of cluster.
class Fleet : public Dialer {
 public:
  // Starts workers for these jobs and tasks, and gives their addresses.
  virtual Result<std::vector<std::string>> Spawn(
      const std::vector<std::pair<std::string, int>>& tasks,
      const std::function<bool()>& interrupted) = 0;
  // After all streams have gone. Ends its threads, and the workers that it has started.
  virtual void Stop() = 0;
};

struct Driver : std::enable_shared_from_this<Driver> {
  using MakeFleet = std::function<Result<std::unique_ptr<Fleet>>(Reactor&, const Settings&)>;

  // In a forked child a driver is never destroyed.
  static Result<std::shared_ptr<Driver>> Create(const ClusterOptions& options, bool owns_workers,
                                                const MakeFleet& make_fleet);

  // Starts so many workers for each job, and joins them.
  Status Populate(const std::map<std::string, int>& jobs);
  // These wait for workers that do not listen yet. An empty address starts one.
  struct Member {
    std::string job;
    int task;
    std::string address;
  };
  Status Join(std::vector<Member> members);
  void Close();
  // Shared state outlives its client, and so must not miss the updates that are on their way.
  void FinishUpdates();
  // A callback may run on one of the threads that Close waits for, and so leaves it to another.
  void CloseFromAnywhere();

  bool inherited() const { return own_fork_depth != fork_depth.load(std::memory_order_relaxed); }

  // A future that is kept outside the turn in which its setter is called. `op` is what it cancels.
  template <typename T>
  struct DrivenPromise final : Producer, std::enable_shared_from_this<DrivenPromise<T>> {
    void Help(std::uint64_t /*ticket*/, TimePoint until) override {
      driver->fleet->Help(done, until);
    }
    void Cancel(std::uint64_t /*ticket*/) override {
      if (!op || driver->inherited()) return;
      const Reactor::Turn turn(*driver->reactor);
      driver->client->Cancel(op);
    }
    // In a turn.
    void Set(typename Future<T>::Outcome outcome) {
      driver->reactor->Defer([self = this->shared_from_this(), outcome = std::move(outcome)] {
        self->promise->Set(outcome);
        self->done.store(true, std::memory_order_release);
      });
    }

    std::shared_ptr<Driver> driver;
    OpPtr op;
    std::optional<Promise<T>> promise;
    std::atomic<bool> done{false};  // Publishes the outcome.
  };

  // Runs `start` in a turn, with a promise that it must see set.
  template <typename T, typename Start>
  Future<T> Begin(OpPtr op, Start start) {
    if (inherited()) return Future<T>::Ready(Inherited());
    const auto result = std::make_shared<DrivenPromise<T>>();
    result->driver = shared_from_this();
    result->op = std::move(op);
    const Future<T> future = result->promise.emplace(result).future();
    const Reactor::Turn turn(*reactor);
    start(result);
    return future;
  }

  // Fails if the wait is interrupted, or `limit` passes.
  template <typename T>
  Status Await(const Future<T>& future, Duration limit = Duration::max()) const {
    constexpr Duration kSlice = std::chrono::milliseconds(50);
    const TimePoint end = Later(reactor->Now(), limit);
    while (!future.WaitFor(std::min(kSlice, end - reactor->Now()))) {
      if (options.interrupted && options.interrupted()) return {Code::kCancelled, "interrupted"};
      if (reactor->Now() >= end) return {Code::kDeadlineExceeded, "the time has run out"};
    }
    return {};
  }

  // Runs `issue` in a turn. Before it, looks for lost workers; after it, waits for room.
  template <typename Work>
  void Issue(Work issue) {
    LookForLost();
    std::optional<Future<>> room;
    {
      const Reactor::Turn turn(*reactor);
      issue();
      if (client->tracker().congested()) room = AskForRoom();
    }
    // An interruption only ends the wait: the op has been issued.
    if (room && !Reactor::InDeferredTask()) static_cast<void>(Await(*room));
  }
  Future<> AskForRoom();
  void LookForLost();

  static Status Inherited();

  const std::uint32_t own_fork_depth = fork_depth.load(std::memory_order_relaxed);
  ClusterOptions options;
  std::unique_ptr<Reactor> reactor;
  std::shared_ptr<Node> node;  // Until it is closed.
  std::unique_ptr<Fleet> fleet;
  std::optional<Client> client;
  std::once_flag closing;

  Mutex mutex;
  std::map<std::string, Function> collectives
      PLAIT_GUARDED_BY(mutex);  // By kind, operator and the members' specs.
  // The tables and named variables that this client has open, by name.
  std::multimap<std::string, std::weak_ptr<const void>> opened PLAIT_GUARDED_BY(mutex);
  std::map<std::string, std::weak_ptr<NamedVariable::Impl>> variables PLAIT_GUARDED_BY(mutex);
  // The names that it has dropped, and not opened since.
  std::set<std::string> dropped PLAIT_GUARDED_BY(mutex);
};

// What the public classes keep private, for the others among them.
struct Internals {
  static Driver& DriverOf(const Cluster& cluster) { return *cluster.driver_; }
  static const RefPtr& RefOf(const Handle& handle) { return handle.ref_; }
  static Handle Wrap(Driver& driver, RefPtr ref) {
    return {driver.shared_from_this(), std::move(ref)};
  }
};

}  // namespace plait::eager
