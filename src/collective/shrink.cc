#include "collective/shrink.h"

#include <fmt/core.h>

#include "base/log.h"

namespace plait {
namespace {

// Waits for `future`. Returns early only with a reason not to wait any longer.
template <typename T>
Status Await(const Future<T>& future, Member& old, const CallOptions& options, TimePoint start) {
  const Duration timeout = options.timeout.value_or(old.options().timeout);
  const Duration stall = old.settings().stall_warning;
  const auto& interrupted = old.options().interrupted;
  const int rank = old.world().rank;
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
      old.WithNode([&](Node& node) { node.WarnOfWhoHasNotAgreed(stall); });
    }
  }
  return {};
}

Result<std::shared_ptr<Member>> Replace(Member& old, const CallOptions& options) {
  const TimePoint start = SystemClock().Now();
  Result<std::shared_ptr<Member>> made = Member::Create();
  if (!made.ok()) return made;
  Member& heir = **made;
  const Bootstrap& bootstrap = old.bootstrap();
  const Result<Addresses> next =
      ListenLike(bootstrap.roster->members[old.world().rank], heir.node(), old.settings());
  if (!next.ok()) return next.status();

  const Future<Survivors> agreement = old.BeginShrinking(*next);
  if (const Status why = Await(agreement, old, options, start); !why.ok()) {
    old.WithNode([&](Node& node) { node.GiveUpAgreeing(why); });
  }
  const Result<Survivors> survivors = agreement.Wait();
  if (!survivors.ok()) return survivors.status();
  const Future<> started = heir.Start({survivors->roster, survivors->rank, bootstrap.cores_suffice},
                                      survivors->rank, old.settings(), old.options(), nullptr);
  if (started.ready() && started.Wait().code() == Code::kResourceExhausted) return started.Wait();
  old.HandOver(heir, survivors->dropped_any);

  // All must return the group that was agreed on, so a failure from here on is its first call's.
  const Future<> greeted = heir.Greet();
  if (const Status why = Await(greeted, old, options, start); !why.ok()) {
    heir.Abort(why.message());
    greeted.WaitFor(Duration::max());
  }
  Log(LogLevel::kInfo, "{} goes on in group \"{}\" of {}. To look inside, {}",
      heir.world().Describe(survivors->rank), heir.world().name, heir.world().size(),
      heir.node().HowToLookInside());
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
