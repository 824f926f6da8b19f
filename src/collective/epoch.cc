#include "collective/epoch.h"

#include <fmt/core.h>
#include <unistd.h>

#include "base/cores.h"
#include "base/log.h"
#include "base/try.h"
#include "bootstrap/launcher_report.h"
#include "collective/calls.h"

namespace plait {
namespace {

// Waits for `future`. Returns early only with a reason not to wait any longer.
template <typename T>
Status Await(const Future<T>& future, Member& old, const CallOptions& options, TimePoint start) {
  const GroupState& group = old.group();
  const Duration timeout = options.timeout.value_or(group.timeout);
  const Duration stall = old.runtime().settings().stall_warning;
  const auto& interrupted = old.runtime().options().interrupted;
  const int rank = group.rank;
  for (bool warned = false; !future.WaitFor(std::chrono::milliseconds(20));) {
    const Duration waited = SystemClock().Now() - start;
    PLAIT_RETURN_IF_ERROR(old.shrink_abort());
    if (waited >= timeout) {
      return {Code::kDeadlineExceeded,
              fmt::format("rank {} reached its timeout of {:g} s", rank, Seconds(timeout))};
    }
    if (options.cancellation && options.cancellation->cancelled()) {
      return {Code::kCancelled, fmt::format("rank {} cancelled it", rank), {rank}};
    }
    if (interrupted && interrupted())
      return {Code::kCancelled, fmt::format("rank {} was interrupted", rank), {rank}};
    if (waited >= stall && !std::exchange(warned, true)) {
      old.WithMembership([&](Membership& membership) {
        membership.WarnOfWhoHasNotAgreed(
            group.id, fmt::format("rank {} has waited {:g} s to shrink group \"{}\"", rank,
                                  Seconds(stall), group.name));
      });
    }
  }
  return {};
}

// With Reach::kNowhere it only shrinks.
Result<Intent> IntentOf(Member& old, Reach reach, Membership& next) {
  const GroupState& group = old.group();
  const Settings& settings = old.runtime().settings();
  const Roster::Member& own = old.runtime().bootstrap().roster->members[group.members[group.rank]];
  const std::shared_ptr<JoinListener> listener = old.listener();
  PLAIT_TRY(const std::string host,
            HostFor(reach, TcpHostOf(own), listener ? listener->tcp_host() : "", settings));
  Intent intent;
  PLAIT_TRY(intent.next, ListenAnew(next, host, settings));
  if (reach != Reach::kNowhere)
    intent.newcomers = listener ? listener->Newcomers(reach) : std::vector<Roster::Member>();
  return intent;
}

Result<std::shared_ptr<Group::Impl>> Replace(Member& old, Reach reach, const CallOptions& options) {
  const TimePoint start = SystemClock().Now();
  const GroupState& group = old.group();
  const Bootstrap& bootstrap = old.runtime().bootstrap();
  PLAIT_TRY(const std::shared_ptr<Runtime> runtime, Runtime::Create());
  PLAIT_TRY(Intent intent, IntentOf(old, reach, runtime->membership()));

  const Future<Survivors> agreement = old.BeginShrinking(std::move(intent));
  if (const Status why = Await(agreement, old, options, start); !why.ok()) {
    old.WithMembership([&](Membership& membership) { membership.GiveUpAgreeing(group.id, why); });
  }
  PLAIT_TRY(const Survivors survivors, agreement.Wait());
  const std::shared_ptr<JoinListener> listener = old.listener();
  if (listener) listener->BeginEpoch(group.name, survivors);
  InitOptions inherited = old.runtime().options();
  inherited.name = group.name;
  inherited.timeout = group.timeout;
  PLAIT_TRY(std::shared_ptr<Group::Impl> heir,
            EnterEpoch(runtime, survivors, old.runtime().settings(), inherited,
                       bootstrap.cores_suffice, bootstrap.threads));
  heir->SetListener(listener);
  runtime->Succeed(old.runtime(), !survivors.dropped.empty());
  const auto& members = bootstrap.roster->members;
  for (const int rank : survivors.dropped) {
    if (survivors.rank == 0 && members[rank].host == members[group.members[group.rank]].host)
      ReportDropped(members[rank].pid);
  }
  old.CloseAfterShrinking();
  GreetEpoch(*heir, [&](const Future<>& greeted) { return Await(greeted, old, options, start); });
  return heir;
}

// The others must not wait for a rank that has failed.
Result<std::shared_ptr<Group::Impl>> ReplaceOrLeave(Member& old, Reach reach,
                                                    const CallOptions& options,
                                                    const std::string& context) {
  Result<std::shared_ptr<Group::Impl>> heir = Replace(old, reach, options);
  if (heir.ok()) return heir;
  Status failure = heir.status().WithContext(context);
  if (failure.code() != Code::kFailedPrecondition) old.Close(failure.message());
  return failure;
}

}  // namespace

Result<std::shared_ptr<Group::Impl>> ShrinkMember(Member& old, const CallOptions& options) {
  const std::string context = fmt::format("shrinking group \"{}\" failed", old.group().name);
  if (options.timeout && *options.timeout <= Duration::zero()) {
    return Status(Code::kInvalidArgument, "the timeout must be above zero").WithContext(context);
  }
  return ReplaceOrLeave(old, Reach::kNowhere, options, context);
}

Result<std::shared_ptr<Group::Impl>> GrowMember(Member& old, const CallOptions& options) {
  const auto context = [&] { return fmt::format("growing group \"{}\" failed", old.group().name); };
  std::array widest = {static_cast<std::uint8_t>(Reach::kNowhere)};
  if (const std::shared_ptr<JoinListener> listener = old.listener())
    widest[0] = static_cast<std::uint8_t>(listener->wanted());
  const CallOptions limits = {.timeout = options.timeout, .cancellation = options.cancellation};
  const Tensor tensor = Tensor::Of(widest);
  const Calls calls = {old.group().rank, old.group().size(), limits};
  old.newcomers().store(0, std::memory_order_relaxed);
  if (const Status polled = old.engine().Run(old.group(), calls.Poll(tensor), nullptr);
      !polled.ok())
    return polled.WithContext(context());
  const auto reach = static_cast<Reach>(widest[0]);
  if (reach == Reach::kNowhere) return std::shared_ptr<Group::Impl>();
  return ReplaceOrLeave(old, reach, options, context());
}

Result<std::shared_ptr<Group::Impl>> EnterEpoch(const std::shared_ptr<Runtime>& runtime,
                                                const Survivors& survivors,
                                                const Settings& settings,
                                                const InitOptions& options, bool had_cores,
                                                int threads) {
  const auto& members = survivors.roster->members;
  Bootstrap bootstrap = {survivors.roster, survivors.rank, had_cores, threads};
  if (survivors.newcomers > 0) {
    const auto cores = static_cast<double>(sysconf(_SC_NPROCESSORS_ONLN));
    const auto here =
        std::ranges::count(members, members[survivors.rank].host, &Roster::Member::host);
    bootstrap.cores_suffice &=
        static_cast<double>(here) <= std::min(cores, CpuQuota().value_or(cores));
  }
  PLAIT_TRY(const Runtime::Started started,
            runtime->Start(bootstrap, survivors.rank, settings, options, nullptr));
  auto member = std::make_shared<Group::Impl>(runtime, started.world);
  if (started.connected.ready() && started.connected.Wait().code() == Code::kResourceExhausted)
    return started.connected.Wait();
  member->newcomers().store(survivors.newcomers, std::memory_order_relaxed);
  return member;
}

void GreetEpoch(Member& member, const std::function<Status(const Future<>&)>& await) {
  const Future<> greeted = member.Greet();
  if (const Status why = await(greeted); !why.ok()) {
    member.Abort(why.message());
    greeted.WaitFor(Duration::max());
  }
  const GroupState& group = member.group();
  Log(LogLevel::kInfo, "{} goes on in group \"{}\" of {}. To look inside, {}",
      group.Describe(group.rank), group.name, group.size(),
      member.runtime().membership().HowToLookInside());
}

}  // namespace plait
