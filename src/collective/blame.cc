#include "collective/blame.h"

#include <algorithm>

#include "base/wire.h"

namespace plait {
namespace {

// A link closes a moment before the overlay says why. Its peer may only have given up on another.
constexpr Duration kVerdictTime = std::chrono::seconds(1);
// If a dead rank finished a call, all others had begun it, and its exchange ends within moments.
constexpr Duration kExchangeTime = std::chrono::milliseconds(150);

std::string WordFarewell(const Farewell& farewell, const GroupState& group) {
  std::string text = "left the group";
  // Call #0 is the barrier of start-up.
  if (const auto ended = farewell.ended.find(group.id); ended != farewell.ended.end()) {
    text +=
        ended->second > 1 ? fmt::format(" after call #{}", ended->second - 1) : " before call #1";
  }
  return farewell.reason.empty() ? text : fmt::format("{}: {}", text, farewell.reason);
}

Status Word(const PeerTable::Trouble& trouble, const GroupState& group) {
  const int rank = group.rank_of[trouble.rank];
  const std::string who = group.Describe(rank);
  std::string text;
  if (!trouble.departure) {
    text = fmt::format("{} has no working link to rank {}: {}", who, group.rank,
                       trouble.link_failure.message());
  } else if (trouble.departure->how == Departure::How::kLeft) {
    text =
        fmt::format("{} {}", who, WordFarewell(Farewell::Decode(trouble.departure->detail), group));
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

}  // namespace

std::string Farewell::Encode() const {
  constexpr std::size_t kLongestReason = 4096;
  constexpr std::size_t kMostGroups = 16384;  // Calls in the others fail through their links.
  WireWriter writer;
  writer.PutString(std::string_view(reason).substr(0, kLongestReason));
  const auto count = static_cast<std::uint32_t>(std::min(ended.size(), kMostGroups));
  writer.Put(count);
  for (auto group = ended.begin(); group != std::next(ended.begin(), count); ++group) {
    writer.Put(group->first).Put(group->second);
  }
  return writer.bytes();
}

Farewell Farewell::Decode(std::string_view bytes) {
  WireReader reader(bytes);
  Farewell farewell = {std::string(reader.GetString()), {}};
  for (auto count = std::min<std::size_t>(reader.Get<std::uint32_t>(), bytes.size()); count > 0;
       --count) {
    const auto group = reader.Get<std::uint64_t>();
    farewell.ended[group] = reader.Get<std::uint64_t>();
  }
  return reader.Finished() ? farewell : Farewell();
}

Status Blame::AtStart(const Operation& operation) const {
  const GroupState& group = operation.group();
  const Call& call = operation.call();
  if (call.kind == Collective::kRecv) return {};  // The message may have been sent in time.
  for (const PeerTable::Trouble& trouble : peers_.troubles()) {
    const int rank = group.rank_of[trouble.rank];
    const bool concerned =
        call.kind != Collective::kSend || rank == call.root || rank == group.rank;
    if (trouble.departure && rank >= 0 && concerned) return Word(trouble, group);
  }
  return {};
}

Status Blame::WhileRunning(const Operation& operation, TimePoint now) const {
  for (const PeerTable::Trouble& trouble : peers_.troubles()) {
    if (Loses(trouble, operation, now)) return Word(trouble, operation.group());
  }
  return {};
}

bool Blame::Loses(const PeerTable::Trouble& trouble, const Operation& operation,
                  TimePoint now) const {
  const GroupState& group = operation.group();
  const int rank = group.rank_of[trouble.rank];
  if (rank < 0) return false;
  const bool cut_off = !trouble.link_failure.ok() && operation.Needs(rank);
  if (!trouble.departure) return cut_off && now - trouble.link_failed_at >= kVerdictTime;
  if (cut_off || rank == group.rank) return true;

  const Duration since = now - trouble.departed_at;
  if (since >= peer_timeout_ && operation.Needs(rank)) return true;
  if (IsTransfer(operation.call().kind)) return LosesTransfer(trouble, operation);
  switch (trouble.departure->how) {
    case Departure::How::kLeft: {
      const Farewell farewell = Farewell::Decode(trouble.departure->detail);
      const auto ended = farewell.ended.find(group.id);
      return operation.stream().key.empty() && ended != farewell.ended.end() &&
             operation.number() >= ended->second;
    }
    case Departure::How::kDied:
      return operation.phase() == Operation::Phase::kExchanging && since >= kExchangeTime;
    case Departure::How::kGone:
      return false;  // It may have left in good order, so only its links tell.
    case Departure::How::kLost:
      break;
  }
  return true;
}

// A transfer concerns two ranks. A receive from any is lost with a rank that failed, since that may
// be the one that it is waiting for, and with the last that could have sent.
bool Blame::LosesTransfer(const PeerTable::Trouble& trouble, const Operation& operation) const {
  const GroupState& group = operation.group();
  const int peer = operation.transfer().peer();
  const Departure::How how = trouble.departure->how;
  if (how == Departure::How::kLost) return peer < 0 || group.members[peer] == trouble.rank;
  if (peer >= 0 || trouble.link_failure.ok()) return false;
  const auto gone = std::ranges::count_if(peers_.troubles(), [&](const PeerTable::Trouble& other) {
    return !other.link_failure.ok() && group.rank_of[other.rank] >= 0;
  });
  return how == Departure::How::kDied || gone == group.size() - 1;
}

Status Blame::InGroup(const GroupState& group) const {
  for (const PeerTable::Trouble& trouble : peers_.troubles()) {
    if (trouble.departure && group.rank_of[trouble.rank] >= 0) return Word(trouble, group);
  }
  return {};
}

}  // namespace plait
