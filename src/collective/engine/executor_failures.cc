// The executor's part in ending calls early: cancelling, and aborting on every rank.

#include <fmt/core.h>

#include <algorithm>

#include "base/wire.h"
#include "collective/engine/executor.h"

namespace plait {
namespace {

using Phase = Operation::Phase;

// Messages of a key that failed this many failures ago have long been dropped.
constexpr std::size_t kMostFailedKeys = 16384;

}  // namespace

void Executor::Cancel(Operation& operation, std::string_view verb) {
  if (operation.phase() >= Phase::kDraining) return;
  const int rank = operation.group().rank;
  Fail(operation,
       {Code::kCancelled, fmt::format("rank {} {} {}", rank, verb, operation.Title()), {rank}});
}

void Executor::Abort(GroupState& group, std::string_view reason) {
  if (group.closed) return;
  Fail(
      group, group.ordered, group.ordered.ended,
      {Code::kCancelled,
       fmt::format("rank {} aborted the group{}{}", group.rank, reason.empty() ? "" : ": ", reason),
       {group.rank}});
}

Status Executor::FailureOf(const GroupState& group) {
  return group.ordered.failure.ok() ? Blame::InGroup(group) : group.ordered.failure;
}

void Executor::AbortForClosing(GroupState& group, std::string_view reason) {
  ForEachCall(&group, [&](Operation& operation) {
    const int rank = group.rank;
    if (operation.call().kind == Collective::kRefused) {
      return Fail(operation, {Code::kMismatch,
                              fmt::format("rank {} made an invalid call: {}", rank,
                                          operation.detached()->refusal.message()),
                              {rank}});
    }
    if (IsTransfer(operation.call().kind)) {
      return operation.Abort({Code::kCancelled, "the group was closed", {rank}});
    }
    const std::string text = fmt::format("{} left the group during {}{}{}", group.Describe(rank),
                                         operation.Title(), reason.empty() ? "" : ": ", reason);
    FailHere(group, operation.stream(), operation.number(), {Code::kCancelled, text, {rank}});
    Announce(group, operation.stream(), operation.number(), {Code::kPeerFailed, text, {rank}});
  });
}

void Executor::Fail(Operation& operation, const Status& cause) {
  if (cause.ok() || operation.aborted()) return;  // The first cause stands, also for its key.
  GroupState& group = operation.group();
  if (!IsTransfer(operation.call().kind))
    return Fail(group, operation.stream(), operation.number(), cause);
  // The ranks that remain may still talk to each other, and what nobody has heard of can simply be
  // taken back. Anything else leaves the other end waiting, and so ends the group.
  const bool contained = cause.code() == Code::kPeerFailed ||
                         (cause.code() == Code::kCancelled && !operation.transfer().engaged());
  if (!contained) Fail(group, group.ordered, group.ordered.ended, cause);
  operation.Abort(cause);
}

void Executor::Fail(GroupState& group, Stream& stream, std::uint64_t from, const Status& cause) {
  if (FailHere(group, stream, from, cause)) Announce(group, stream, from, cause);
}

void Executor::Announce(const GroupState& group, const Stream& stream, std::uint64_t from,
                        const Status& cause) {
  control_.Announce(
      Notice::Topic::kAbort,
      WireWriter().Put(group.id).PutString(stream.key).Put(from).PutStatus(cause).bytes());
}

void Executor::OnAbort(const Notice& notice) {
  WireReader reader(notice.body);
  const auto id = reader.Get<std::uint64_t>();
  const std::string_view key = reader.GetString();
  const auto from = reader.Get<std::uint64_t>();
  const Status cause = reader.GetStatus();
  if (!reader.Finished() || cause.ok()) return;
  if (GroupState* group = groups_.Find(id); group == nullptr) {
    if (key.empty() && from == 0) groups_.Keep(id, {notice.origin, cause});
  } else if (group->rank_of[notice.origin] >= 0) {
    FailHere(*group, StreamOf(*group, key), from, cause);
  }
}

// Returns whether this is news. Calls before `from` go on, since the rank that failed has done its
// part in them. The calls of a key have no common numbers, so they all fail.
bool Executor::FailHere(GroupState& group, Stream& stream, std::uint64_t from,
                        const Status& cause) {
  const bool keyed = !stream.key.empty();
  if (keyed) from = 0;
  if (from >= stream.fails_from) return false;
  stream.fails_from = from;
  stream.failure = cause;
  const auto abort = [&](Stream& victim, std::uint64_t first) {
    // They end in the order of aborting, and leave their stream most cheaply at one of its ends.
    const std::size_t kept = victim.PlaceOf(first);
    for (std::size_t i = kept, size = victim.calls.size(); i < size; ++i) {
      Operation& call = *victim.calls[kept == 0 ? i : size - 1 - (i - kept)];
      call.Abort(cause);
    }
    if (first <= victim.ended) victim.DropEarlyMessages();
  };
  abort(stream, from);
  if (!keyed) {
    for (auto& [key, other] : group.keyed) abort(other, 0);
    for (auto& [number, other] : group.transfers) abort(other, 0);
    group.mailbox.Drop();
    std::erase_if(group.keyed, [](const auto& entry) { return entry.second.calls.empty(); });
    return true;
  }
  group.failed_keys.Push(stream.key);
  if (group.failed_keys.size() > kMostFailedKeys) {
    const auto oldest = group.keyed.find(group.failed_keys.Pop());
    if (oldest != group.keyed.end() && oldest->second.calls.empty()) group.keyed.erase(oldest);
  }
  return true;
}

}  // namespace plait
