#include "collective/diagnostics/blame.h"

#include <algorithm>

#include "base/try.h"

namespace plait {
namespace {

// A link closes a moment before the overlay says why. Its peer may only have given up on another.
constexpr Duration kVerdictTime = std::chrono::seconds(1);
// If a dead rank finished a call, all others had begun it, and its exchange ends within moments.
constexpr Duration kExchangeTime = std::chrono::milliseconds(150);

std::string DescribeClosing(const Trouble& trouble) {
  std::string text = "left the group";
  // Call #0 is the barrier of start-up.
  if (const auto ended = trouble.calls_ended) {
    text += *ended > 1 ? fmt::format(" after call #{}", *ended - 1) : " before call #1";
  }
  const std::string& reason = trouble.departure->detail;
  return reason.empty() ? text : fmt::format("{}: {}", text, reason);
}

Status WordVerdict(const LinkFailure& failure, const GroupState& group) {
  const int rank = group.rank_of[failure.rank];
  const int other = group.rank_of[failure.other];
  if (failure.why.code() == Code::kResourceExhausted) {
    return {Code::kResourceExhausted,
            fmt::format("{} has no room for its link to rank {}: {}", group.Describe(rank), other,
                        failure.why.message()),
            {rank}};
  }
  return {Code::kPeerFailed,
          fmt::format("{} has no working link to {}: {}", group.Describe(rank),
                      group.Describe(other), failure.why.message()),
          {std::min(rank, other), std::max(rank, other)}};
}

Status Word(const Trouble& trouble, const GroupState& group) {
  if (trouble.verdict) return WordVerdict(*trouble.verdict, group);
  const int rank = group.rank_of[trouble.rank];
  const std::string who = group.Describe(rank);
  std::string text;
  if (!trouble.departure) {
    text = fmt::format("{} has no working link to rank {}: {}", who, group.rank,
                       trouble.link_failure.message());
  } else if (trouble.departure->how == Departure::How::kLeft) {
    text = fmt::format("{} {}", who, DescribeClosing(trouble));
  } else if (rank == group.rank) {
    text = fmt::format("this rank was dropped: {} {}", who, trouble.departure->detail);
  } else {
    // A call that has ended here had all that it needed from that rank.
    const std::string_view what =
        trouble.departure->how == Departure::How::kDied
            ? "died: it was killed, crashed, or exited without closing the group"
        : trouble.departure->how == Departure::How::kGone
            ? "has exited"
            : std::string_view(trouble.departure->detail);
    text = fmt::format("{} {}. Its last finished call was {}.", who, what, group.LastCall());
  }
  return {Code::kPeerFailed, std::move(text), {rank}};
}

// A transfer concerns two ranks. A receive from any is lost with a rank that failed, since that may
// be the one that it is waiting for, and with the last that could have sent.
bool LosesTransfer(const Trouble& trouble, const Operation& operation) {
  const GroupState& group = operation.group();
  const int peer = operation.transfer().peer();
  const Departure::How how = trouble.departure->how;
  if (how == Departure::How::kLost) return peer < 0 || group.members[peer] == trouble.rank;
  if (peer >= 0 || trouble.link_failure.ok()) return false;
  const auto gone = std::ranges::count_if(
      group.troubles, [&](const Trouble& other) { return !other.link_failure.ok(); });
  return how == Departure::How::kDied || gone == group.size() - 1;
}

}  // namespace

Status Blame::AtStart(const Operation& operation) {
  const GroupState& group = operation.group();
  const Call& call = operation.call();
  if (call.kind == Collective::kRecv) return {};  // The message may have been sent in time.
  for (const Trouble& trouble : group.troubles) {
    const int rank = group.rank_of[trouble.rank];
    const bool concerned =
        call.kind != Collective::kSend || rank == call.root || rank == group.rank;
    // A send that fits a link's buffer would not notice that the link gets nowhere.
    const bool hopeless = trouble.departure || (trouble.verdict && call.kind == Collective::kSend);
    if (hopeless && concerned) return Word(trouble, group);
  }
  return {};
}

Status Blame::WhileRunning(const Operation& operation, TimePoint now) const {
  for (const Trouble& trouble : operation.group().troubles) {
    if (Loses(trouble, operation, now)) return Word(trouble, operation.group());
  }
  return {};
}

bool Blame::Loses(const Trouble& trouble, const Operation& operation, TimePoint now) const {
  const GroupState& group = operation.group();
  const int rank = group.rank_of[trouble.rank];
  const bool cut_off = !trouble.link_failure.ok() &&
                       (trouble.link_works ? operation.Expects(rank) : operation.Needs(rank));
  if (!trouble.departure)
    return cut_off && (trouble.verdict || now - trouble.link_failed_at >= kVerdictTime);
  if (cut_off || rank == group.rank) return true;

  const Duration since = now - trouble.departed_at;
  if (since >= peer_timeout_ && operation.Needs(rank)) return true;
  if (IsTransfer(operation.call().kind)) return LosesTransfer(trouble, operation);
  switch (trouble.departure->how) {
    case Departure::How::kLeft:
      return operation.stream().key.empty() && trouble.calls_ended &&
             operation.number() >= *trouble.calls_ended;
    case Departure::How::kDied:
      return operation.phase() == Operation::Phase::kExchanging && since >= kExchangeTime;
    case Departure::How::kGone:
      return false;  // It may have left in good order, so only its links tell.
    case Departure::How::kLost:
      break;
  }
  return true;
}

Status Blame::InGroup(const GroupState& group) {
  for (const Trouble& trouble : group.troubles) {
    if (trouble.departure) return Word(trouble, group);
  }
  return {};
}

Status Blame::ToShrink(const GroupState& group) {
  PLAIT_RETURN_IF_ERROR(InGroup(group));
  for (const Trouble& trouble : group.troubles) {
    if (trouble.verdict) return Word(trouble, group);
  }
  return {};
}

}  // namespace plait
