#include "plait/init.h"

#include "base/per_process.h"
#include "base/try.h"
#include "base/wording.h"
#include "bootstrap/launcher_report.h"
#include "bootstrap/store_location.h"
#include "collective/join.h"
#include "collective/member.h"
#include "node/environment.h"

namespace plait {
namespace {

constexpr int kMostDevices = 256;

Status Validate(int devices, const InitOptions& options) {
  const auto invalid = [](std::string text) {
    return Status(Code::kInvalidArgument, std::move(text));
  };
  if (devices < 1 || devices > kMostDevices) {
    return invalid(fmt::format("devices is {}, but must be from 1 to {}", devices, kMostDevices));
  }
  if (options.timeout <= Duration::zero()) return invalid("the timeout must be above zero");
  if (options.size < 1 || options.size > kMostRanks) {
    return invalid(
        fmt::format("the size is {}, but must be from 1 to {}", options.size, kMostRanks));
  }
  if (options.rank < 0 || options.rank >= options.size) {
    return invalid(
        fmt::format("rank {} is out of range in a job of {}", options.rank, options.size));
  }
  if (options.global_rank >= kMostRanks) {
    return invalid(fmt::format("the global rank is {}, but must be below {}", options.global_rank,
                               kMostRanks));
  }
  if (!options.store && options.size > 1) return invalid("a rank and a size need a store");
  return {};
}

Result<StoreLocation> FindStore(const InitOptions& options, const Settings& settings,
                                const Patience& patience) {
  if (options.store) {
    const std::string host =
        options.store_host.empty() ? std::string(Variable("MASTER_ADDR")) : options.store_host;
    return StoreLocation{options.store, options.rank, options.size, host};
  }
  PLAIT_TRY(const Placement placement, Placement::FromEnvironment());
  if (placement.size == 1) return StoreLocation{MakeMemoryStore()};
  static std::atomic<int> rounds{0};  // Publishes nothing.
  return OpenStore(placement, settings, rounds.fetch_add(1, std::memory_order_relaxed), patience);
}

Status AwaitAll(const std::vector<Future<>>& futures, const Patience& patience) {
  for (const Future<>& future : futures) {
    while (!future.WaitFor(std::chrono::milliseconds(50))) {
      if (patience.interrupted && patience.interrupted()) return {Code::kCancelled, "interrupted"};
      if (SystemClock().Now() >= patience.deadline) {
        return {Code::kDeadlineExceeded,
                "every rank has joined, but they could not connect before the deadline"};
      }
    }
    PLAIT_RETURN_IF_ERROR(future.Wait());
  }
  return {};
}

Result<Settings> SettingsFor(int devices, const InitOptions& options) {
  PLAIT_RETURN_IF_ERROR(Validate(devices, options));
  PLAIT_TRY(Settings settings, Settings::FromEnvironment(options.transport));
  SetLogLevel(settings.log_level);
  return settings;
}

// PLAIT_JOIN speaks only of a process's first group, or a second would join the first.
std::atomic<bool>& InListedJob() {
  struct Flag {
    std::atomic<bool> set{false};  // Publishes nothing.
  };
  return PerProcess<Flag>().set;
}

Status StartUp(std::vector<std::shared_ptr<Group::Impl>>& members, int devices,
               const InitOptions& options) {
  const Result<Settings> settings = SettingsFor(devices, options);
  if (!settings.ok()) return settings.status();
  const bool listed = !settings->join_addresses.empty() && (!options.store || options.whole_job);
  if (listed) PLAIT_RETURN_IF_ERROR(CheckGuarded(settings->join_addresses, *settings));
  Patience patience = {Later(SystemClock().Now(), options.timeout), options.interrupted,
                       options.timeout};
  // Rank 0 keeps the store open until the barrier below, when all have read it.
  const Result<StoreLocation> location = FindStore(options, *settings, patience);
  if (!location.ok()) return location.status();

  const StoreAllGather all_gather = {*location->store, location->task, location->tasks, patience};
  std::vector<std::shared_ptr<Runtime>> runtimes;
  std::vector<Membership*> memberships;
  for (int device = 0; device < devices; ++device) {
    const Result<std::shared_ptr<Runtime>> runtime = Runtime::Create();
    if (!runtime.ok()) return all_gather.CannotJoin(runtime.status());
    memberships.push_back(&runtimes.emplace_back(*runtime)->membership());
  }
  const Result<Bootstrap> bootstrap =
      RunBootstrap(all_gather, memberships, options.global_rank, location->host, *settings);
  if (!bootstrap.ok()) return bootstrap.status();

  const auto hub = std::make_shared<LocalHub>();
  std::vector<Future<>> futures;
  futures.reserve(runtimes.size());
  for (int rank = bootstrap->first_rank; const auto& runtime : runtimes) {
    PLAIT_TRY(const Runtime::Started started,
              runtime->Start(*bootstrap, rank++, *settings, options, hub));
    members.push_back(std::make_shared<Group::Impl>(runtime, started.world));
    futures.push_back(started.connected);
  }
  PLAIT_RETURN_IF_ERROR(AwaitAll(futures, patience));
  futures.clear();
  for (const auto& member : members) futures.push_back(member->Greet());
  PLAIT_RETURN_IF_ERROR(AwaitAll(futures, patience));
  // Only now, when no rank of this start-up can take this one for a member of an earlier job.
  if (listed && !InListedJob().exchange(true, std::memory_order_relaxed)) {
    PLAIT_RETURN_IF_ERROR(members[0]->OpenListener(true).status());
    ReportAdmission();
  }
  Log(LogLevel::kInfo, "{} joined group \"{}\" of {}. To look inside, {}",
      bootstrap->roster->Describe(bootstrap->first_rank), options.name, bootstrap->roster->size(),
      memberships[0]->HowToLookInside());
  return {};
}

Result<std::optional<Group>> Enter(std::string_view address, bool insist,
                                   const InitOptions& options) {
  PLAIT_TRY(const Settings settings, SettingsFor(1, options));
  PLAIT_TRY(const std::vector<std::string> addresses,
            address.empty() ? settings.join_addresses : ParseJoinAddresses("the address", address));
  if (addresses.empty())
    return Invalid("it needs a member's address, and {} is not set", kJoinVariable);
  PLAIT_TRY(std::shared_ptr<Group::Impl> member,
            JoinAt(addresses, insist || settings.respawned, settings, options));
  if (!member) return std::optional<Group>();
  InListedJob().store(true, std::memory_order_relaxed);
  return std::optional(Group(std::move(member)));
}

constexpr const char* kJoiningFailed = "joining the running job failed";

}  // namespace

Result<Group> Join(std::string_view address, const InitOptions& options) {
  const Result<std::optional<Group>> group = Enter(Trim(address), true, options);
  if (!group.ok()) return group.status().WithContext(kJoiningFailed);
  return group->value();  // NOLINT(bugprone-unchecked-optional-access): it has insisted.
}

Result<std::optional<Group>> Rejoin(const InitOptions& options) {
  if (!IsSet(kJoinVariable) || InListedJob().load(std::memory_order_relaxed))
    return std::optional<Group>();
  Result<std::optional<Group>> group = Enter("", false, options);
  return group.ok() ? group : group.status().WithContext(kJoiningFailed);
}

Result<std::vector<Group>> InitDevices(int devices, const InitOptions& options) {
  if (!options.store && IsSet(kJoinVariable)) {
    if (devices > 1)
      return Invalid("{} is set, but a process with several devices cannot join a running job",
                     kJoinVariable);
    PLAIT_RETURN_IF_ERROR(Validate(devices, options));
    PLAIT_TRY(const std::optional<Group> joined, Rejoin(options));
    if (joined) return std::vector{*joined};
  }
  std::vector<std::shared_ptr<Group::Impl>> members;
  if (const Status status = StartUp(members, devices, options); !status.ok()) {
    if (status.code() == Code::kPeerFailed) ReportFailureOfAnotherRank();
    for (const auto& member : members) member->Close(status.message());
    return status.WithContext(fmt::format("joining group \"{}\" failed", options.name));
  }
  return std::vector<Group>(members.begin(), members.end());
}

Result<Group> Init(const InitOptions& options) {
  const Result<std::vector<Group>> groups = InitDevices(1, options);
  if (!groups.ok()) return groups.status();
  return groups->front();
}

}  // namespace plait
