#include "collective/shrink.h"

#include <fmt/core.h>

#include "base/log.h"

namespace plait {
namespace {

// Waits for `future`, and calls `give_up` once if there is a reason not to wait any longer.
template <typename T, typename GiveUp>
void Await(const Future<T>& future, const Member& member, const CallOptions& options,
           GiveUp give_up) {
  const Duration timeout = options.timeout.value_or(member.options().timeout);
  const TimePoint deadline = Later(SystemClock().Now(), timeout);
  const auto& interrupted = member.options().interrupted;
  const int rank = member.world().rank;
  Status why;
  while (why.ok() && !future.WaitFor(std::chrono::milliseconds(20))) {
    if (SystemClock().Now() >= deadline) {
      why = {Code::kDeadlineExceeded,
             fmt::format("rank {} reached its timeout of {:g} s", rank, Seconds(timeout))};
    } else if (options.cancellation && options.cancellation->cancelled()) {
      why = {Code::kCancelled, fmt::format("rank {} cancelled it", rank), {rank}};
    } else if (interrupted && interrupted()) {
      why = {Code::kCancelled, fmt::format("rank {} was interrupted", rank), {rank}};
    }
  }
  if (!why.ok()) give_up(why);
  future.WaitFor(Duration::max());
}

Result<std::shared_ptr<Member>> Replace(Member& old, const CallOptions& options) {
  Result<std::shared_ptr<Member>> made = Member::Create();
  if (!made.ok()) return made;
  Member& heir = **made;
  const Meeting& meeting = old.meeting();
  const Result<Addresses> next =
      ListenLike(meeting.roster->members[old.world().rank], heir.mesh(), old.settings());
  if (!next.ok()) return next.status();

  const Future<Survivors> agreement = old.BeginShrinking(*next);
  Await(agreement, old, options, [&](const Status& why) { old.GiveUpShrinking(why); });
  const Result<Survivors> survivors = agreement.Wait();
  if (!survivors.ok()) return survivors.status();
  const Future<> started = heir.Start({survivors->roster, survivors->rank, meeting.cores_suffice},
                                      survivors->rank, old.settings(), old.options(), nullptr);
  if (started.ready() && started.Wait().code() == Code::kResourceExhausted) return started.Wait();
  old.HandOver(heir, survivors->dropped_any);

  // All must return the group that was agreed on, so a failure from here on is its first call's.
  const Future<> greeted = heir.Greet();
  Await(greeted, heir, options, [&](const Status& /*why*/) { greeted.Cancel(); });
  Log(LogLevel::kInfo, "{} goes on in group \"{}\" of {}. To look inside, {}",
      heir.world().Describe(survivors->rank), heir.world().name, heir.world().size(),
      heir.mesh().HowToLookInside());
  return made;
}

}  // namespace

Result<std::shared_ptr<Member>> ShrinkMember(Member& old, const CallOptions& options) {
  const std::string context = fmt::format("shrinking group \"{}\" failed", old.world().name);
  if (options.timeout && *options.timeout <= Duration::zero()) {
    return Status(Code::kInvalidArgument, "the timeout must be above zero").WithContext(context);
  }
  Result<std::shared_ptr<Member>> heir = Replace(old, options);
  if (heir.ok()) return heir;
  Status failure = heir.status().WithContext(context);
  // The others must not wait for this rank.
  if (failure.code() != Code::kFailedPrecondition) old.Close(failure.message());
  return failure;
}

}  // namespace plait
