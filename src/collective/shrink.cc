#include "collective/shrink.h"

#include <fmt/core.h>

#include "base/log.h"
#include "base/try.h"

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

Result<std::shared_ptr<Group::Impl>> Replace(Member& old, const CallOptions& options) {
  const TimePoint start = SystemClock().Now();
  const GroupState& group = old.group();
  const Bootstrap& bootstrap = old.runtime().bootstrap();
  const Settings& settings = old.runtime().settings();
  PLAIT_TRY(const std::shared_ptr<Runtime> runtime, Runtime::Create());
  PLAIT_TRY(const Addresses next, ListenLike(bootstrap.roster->members[group.members[group.rank]],
                                             runtime->membership(), settings));

  const Future<Survivors> agreement = old.BeginShrinking(next);
  if (const Status why = Await(agreement, old, options, start); !why.ok()) {
    old.WithMembership([&](Membership& membership) { membership.GiveUpAgreeing(group.id, why); });
  }
  PLAIT_TRY(const Survivors survivors, agreement.Wait());
  InitOptions inherited = old.runtime().options();
  inherited.name = group.name;
  inherited.timeout = group.timeout;
  PLAIT_TRY(
      const Runtime::Started started,
      runtime->Start({survivors.roster, survivors.rank, bootstrap.cores_suffice, bootstrap.threads},
                     survivors.rank, settings, inherited, nullptr));
  auto heir = std::make_shared<Group::Impl>(runtime, started.world);
  if (started.connected.ready() && started.connected.Wait().code() == Code::kResourceExhausted)
    return started.connected.Wait();
  runtime->Succeed(old.runtime(), survivors.dropped_any);
  old.CloseAfterShrinking();

  // All must return the group that was agreed on, so a failure from here on is its first call's.
  const Future<> greeted = heir->Greet();
  if (const Status why = Await(greeted, old, options, start); !why.ok()) {
    heir->Abort(why.message());
    greeted.WaitFor(Duration::max());
  }
  Log(LogLevel::kInfo, "{} goes on in group \"{}\" of {}. To look inside, {}",
      heir->group().Describe(survivors.rank), group.name, heir->group().size(),
      runtime->membership().HowToLookInside());
  return heir;
}

}  // namespace

Result<std::shared_ptr<Group::Impl>> ShrinkMember(Member& old, const CallOptions& options) {
  const std::string context = fmt::format("shrinking group \"{}\" failed", old.group().name);
  if (options.timeout && *options.timeout <= Duration::zero()) {
    return Status(Code::kInvalidArgument, "the timeout must be above zero").WithContext(context);
  }
  Result<std::shared_ptr<Group::Impl>> heir = Replace(old, options);
  if (heir.ok()) return heir;
  Status failure = heir.status().WithContext(context);
  // The others must not wait for this rank.
  if (failure.code() != Code::kFailedPrecondition) old.Close(failure.message());
  return failure;
}

}  // namespace plait
