#include "remote/client/driver.h"

#include "base/log.h"
#include "node/host.h"

namespace plait::eager {
namespace {

constexpr int kMostWorkersStarted = 1024;

Status Validate(const ClusterOptions& options) {
  for (const Duration timeout :
       {options.op_timeout, options.connect_timeout.value_or(Duration(1))}) {
    if (timeout <= Duration::zero())
      return Invalid("a timeout must be above zero, not {:g} s", Seconds(timeout));
  }
  if (options.lease > Duration::zero() && options.lease < std::chrono::milliseconds(100)) {
    return Invalid("a lease must be at least 0.1 s, or 0 for one that never ends, not {:g} s",
                   Seconds(*options.lease));
  }
  return {};
}

}  // namespace

Status Driver::Inherited() {
  return {Code::kFailedPrecondition,
          "the cluster was inherited through fork, and only its parent can use it"};
}

Result<std::shared_ptr<Driver>> Driver::Create(const ClusterOptions& options, bool owns_workers,
                                               const MakeFleet& make_fleet) {
  PLAIT_RETURN_IF_ERROR(Validate(options));
  PLAIT_TRY(Settings settings, Settings::FromEnvironment());
  SetLogLevel(settings.log_level);
  if (options.token) settings.token = Trim(*options.token);
  if (owns_workers && settings.token.empty()) settings.token = Hex(SystemRandom().Bytes(16));

  const std::shared_ptr<Driver> driver(new Driver, [](Driver* old) {
    if (old->inherited()) return;
    old->Close();
    delete old;
  });
  driver->options = options;
  driver->options.connect_timeout = options.connect_timeout.value_or(settings.peer_timeout);
  PLAIT_TRY(driver->node, Node::OfThisProcess());
  PLAIT_TRY(driver->reactor, Reactor::Create());
  Reactor& reactor = *driver->reactor;
  PLAIT_TRY(driver->fleet, make_fleet(reactor, settings));
  const Duration lease = options.lease.value_or(owns_workers ? Duration() : settings.peer_timeout);
  PLAIT_TRY(Tracer * tracer, Tracer::Open(settings.trace_folder, "client"));
  driver->client.emplace(reactor, driver->node->platform(), *driver->fleet,
                         Client::Terms{settings, HostId(), options.op_timeout, lease, tracer},
                         [&reactor] { reactor.Wake(); });
  PLAIT_RETURN_IF_ERROR(reactor.Start("plait-client", driver->client->peer_pool()));
  return driver;
}

Status Driver::Populate(const std::map<std::string, int>& jobs) {
  std::vector<Member> members;
  for (const auto& [job, count] : jobs) {
    if (count < 0 || count + members.size() > kMostWorkersStarted) {
      return Invalid("the job \"{}\" has {} workers, but all jobs together may have 1 to {}", job,
                     count, kMostWorkersStarted);
    }
    for (int task = 0; task < count; ++task) members.push_back({job, task, ""});
  }
  return Join(std::move(members));
}

Status Driver::Join(std::vector<Member> members) {
  if (inherited()) return Inherited();
  if (members.empty()) return Invalid("a cluster needs at least one worker");
  const auto name = [](const Member& member) {
    return DeviceName{member.job, member.task}.ToString();
  };
  std::vector<std::pair<std::string, int>> unstarted;
  for (const Member& member : members) {
    if (!IsJobName(member.job) || member.task < 0) {
      return Invalid(
          "\"{}\" and {} are not a job's name, of letters, digits, _, - and ., and a task",
          member.job, member.task);
    }
    const Reactor::Turn turn(*reactor);
    PLAIT_RETURN_IF_ERROR(client->MayJoin(name(member)));
    if (member.address.empty()) unstarted.emplace_back(member.job, member.task);
  }
  if (!unstarted.empty()) {
    PLAIT_TRY(const std::vector<std::string> addresses,
              fleet->Spawn(unstarted, options.interrupted));
    for (auto address = addresses.begin(); Member & member : members) {
      if (member.address.empty()) member.address = *address++;
    }
  }

  const TimePoint end = Later(reactor->Now(), *options.connect_timeout);
  for (Duration pause = std::chrono::milliseconds(5);;
       pause = std::min<Duration>(2 * pause, std::chrono::milliseconds(200))) {
    std::vector<Future<>> joins;
    joins.reserve(members.size());
    for (const Member& member : members) {
      joins.push_back(Begin<void>(nullptr, [&](const auto& result) {
        client->Join(name(member), member.address, [result](const Status& it) { result->Set(it); });
      }));
    }
    std::vector<Member> absent;
    std::vector<Status> errors;
    for (std::size_t i = 0; i < joins.size(); ++i) {
      Status status = Await(joins[i], std::max<Duration>(end - reactor->Now(), 20 * pause));
      if (status.code() == Code::kDeadlineExceeded) {
        status = Status(Code::kUnavailable, fmt::format("{} at {} does not answer",
                                                        name(members[i]), members[i].address));
      } else if (status.ok()) {
        status = joins[i].Wait();
      }
      if (status.ok()) continue;
      if (status.code() != Code::kUnavailable && status.code() != Code::kPeerFailed) return status;
      absent.push_back(members[i]);
      errors.push_back(status);
    }
    if (absent.empty()) return {};
    if (reactor->Now() >= end) {
      return Status(Code::kPeerFailed,
                    fmt::format("after {:g} s, {}", Seconds(*options.connect_timeout),
                                Combine(errors).message()))
          .WithTask(name(absent[0]));
    }
    members = std::move(absent);
    const Promise<> never;
    if (Status slept = Await(never.future(), pause); slept.code() == Code::kCancelled) return slept;
  }
}

void Driver::LookForLost() {
  constexpr Duration kLongestLook = std::chrono::milliseconds(500);
  if (inherited() || !client->any_lost() || Reactor::InDeferredTask()) return;
  const Future<> looked = Begin<void>(
      nullptr, [&](const auto& result) { client->LookForLost([result] { result->Set({}); }); });
  looked.WaitFor(kLongestLook);
}

Future<> Driver::AskForRoom() {
  const auto promise = std::make_shared<Promise<>>();
  Future<> room = promise->future();
  client->tracker().WhenRoom([promise] { promise->Set({}); });
  fleet->Hurry();
  return room;
}

void Driver::Close() {
  if (inherited() || !fleet) return;
  std::call_once(closing, [this] {
    {
      const Reactor::Turn turn(*reactor);
      if (client) client->Close();
    }
    reactor->Stop();
    fleet->Stop();
    const Reactor::Turn turn(*reactor);
    if (client) client->peer_pool().Poll();  // This drops its links.
    node.reset();
  });
}

void Driver::FinishUpdates() {
  if (inherited()) return;
  if (const MutexLock lock(mutex); std::exchange(opened, {}).empty()) return;
  const Future<> finished = Begin<void>(nullptr, [&](const auto& result) {
    client->tracker().WatchAll([result] { result->Set({}); });
  });
  Status waited = Await(finished, std::chrono::seconds(1));
  if (waited.code() == Code::kDeadlineExceeded) {
    Log(LogLevel::kWarning, "closing waits up to {:g} s for ops that may update shared state",
        Seconds(*options.connect_timeout));
    waited = Await(finished, *options.connect_timeout);
  }
  if (!waited.ok()) Log(LogLevel::kWarning, "closing cancels ops that may update shared state");
}

void Driver::CloseFromAnywhere() {
  const auto close = [self = shared_from_this()] {
    self->FinishUpdates();
    self->Close();
  };
  if (!Reactor::InDeferredTask()) return close();
  Result<std::thread> thread = StartThread("plait-close", close);
  if (thread.ok()) thread->detach();
}

}  // namespace plait::eager
