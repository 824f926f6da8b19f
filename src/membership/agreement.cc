#include "membership/agreement.h"

#include <fmt/core.h>

#include "base/wire.h"
#include "base/wording.h"

namespace plait {

std::uint64_t Agreement::GroupOf(const Notice& notice) {
  return WireReader(notice.body).Get<std::uint64_t>();
}

Agreement::Agreement(Overlay& overlay, const Roster& roster, Candidacy own,
                     std::span<const Notice> earlier, Promise<Survivors> promise)
    : overlay_(overlay),
      roster_(roster),
      group_(own.group),
      members_(std::move(own.members)),
      rank_(own.rank),
      next_(std::move(own.next)),
      promise_(std::move(promise)),
      votes_(members_.size()) {
  for (int rank = 0; rank < size(); ++rank) rank_of_[members_[rank]] = rank;
  for (const int rank : own.left) left_[rank] = {};
  for (const Notice& notice : earlier) Note(notice.origin, notice.body);
  Advance();
}

void Agreement::OnLeft(int rank) {
  left_[rank] = {};
  Advance();
}

const Departure* Agreement::DepartureOf(int rank) const {
  const auto left = left_.find(rank);
  return left != left_.end() ? &left->second : overlay_.DepartureOf(members_[rank]);
}

std::vector<int> Agreement::Missing() const {
  std::vector<int> missing;
  for (int rank = 0; promise_ && rank < size(); ++rank) {
    if (votes_[rank].follows < 0 && DepartureOf(rank) == nullptr) missing.push_back(rank);
  }
  return missing;
}

void Agreement::GiveUp(const Status& why) {
  if (!promise_) return;
  std::vector<int> missing = Missing();
  if (why.code() != Code::kDeadlineExceeded || missing.empty()) return Finish(why);
  const std::string text = fmt::format("{}, and {} {} not made the call", why.message(),
                                       NameRanks(missing), missing.size() == 1 ? "has" : "have");
  Finish(Status(why.code(), text, std::move(missing)));
}

void Agreement::OnNotice(const Notice& notice) {
  Note(notice.origin, notice.body);
  Advance();
}

void Agreement::Say(Step step, int leader, std::string_view members) {
  WireWriter writer;
  writer.Put(group_).Put(step).Put(leader).PutString(members);
  if (step == Step::kFollow) writer.PutString(next_.unix_address).PutString(next_.tcp_address);
  overlay_.Announce(Notice::Topic::kAgreement, writer.bytes());
  Note(members_[rank_], writer.bytes());
}

void Agreement::Note(int job_rank, std::string_view body) {
  WireReader reader(body);
  reader.Get<std::uint64_t>();
  const auto step = reader.Get<Step>();
  const int leader = reader.Get<std::int32_t>();
  const std::string_view members = reader.GetString();
  Addresses next;
  if (step == Step::kFollow)
    next = {std::string(reader.GetString()), std::string(reader.GetString())};
  if (!reader.Finished() || !rank_of_.contains(job_rank)) return;
  const int origin = rank_of_[job_rank];
  const bool whole = std::ssize(members) == size();
  if (step == Step::kFollow) {
    votes_[origin].follows = leader;
    votes_[origin].next = std::move(next);
  } else if (step == Step::kAccept) {
    votes_[origin].accepted = leader;
  } else if (step == Step::kPropose && whole && origin > proposer_) {
    proposer_ = origin;
    proposal_ = members;
  } else if (step == Step::kDecide && whole) {
    decision_ = members;
  }
}

void Agreement::Advance() {
  if (!promise_) return;
  if (const Departure* own = DepartureOf(rank_)) {
    return Finish(Status(Code::kPeerFailed,
                         fmt::format("this rank was dropped: {} {}",
                                     roster_.Describe(members_[rank_], rank_), own->detail),
                         {rank_}));
  }
  if (!decision_.empty()) return Finish(Decided());
  if (const Status quorum = CheckQuorum(); !quorum.ok()) return Finish(quorum);

  int leader = 0;
  while (DepartureOf(leader) != nullptr) ++leader;
  if (votes_[rank_].follows != leader) Say(Step::kFollow, leader);
  if (leader == rank_ && proposer_ < rank_ && AllWhoRemain(&Vote::follows, leader)) {
    std::string members = proposal_;
    for (int rank = 0; proposal_.empty() && rank < size(); ++rank) {
      members.push_back(DepartureOf(rank) == nullptr ? '\1' : '\0');
    }
    Say(Step::kPropose, leader, members);
  }
  if (proposer_ == leader && votes_[rank_].accepted != leader) Say(Step::kAccept, leader);
  if (leader == rank_ && AllWhoRemain(&Vote::accepted, leader)) {
    Say(Step::kDecide, leader, proposal_);
    Finish(Decided());
  }
}

Status Agreement::CheckQuorum() const {
  int remaining = 0;
  std::vector<int> lost;
  bool has_lowest = false;
  for (int rank = 0; rank < size(); ++rank) {
    if (const Departure* departure = DepartureOf(rank); departure == nullptr) {
      has_lowest |= lost.empty();
      ++remaining;
    } else if (!departure->exited()) {
      lost.push_back(rank);
    }
  }
  if (remaining + (has_lowest ? 1 : 0) > std::ssize(lost)) return {};
  const std::string text = fmt::format(
      "there is no majority: {} of the {} ranks that may still be running can be reached. {} did "
      "not answer, and may be going on without this side",
      remaining, remaining + lost.size(), NameRanks(lost));
  return {Code::kPeerFailed, text, std::move(lost)};
}

bool Agreement::AllWhoRemain(int Vote::* field, int leader) const {
  for (int rank = 0; rank < size(); ++rank) {
    if (votes_[rank].*field != leader && DepartureOf(rank) == nullptr) return false;
  }
  return true;
}

void Agreement::Finish(Result<Survivors> outcome) {
  std::exchange(promise_, std::nullopt)->Set(std::move(outcome));
}

Result<Survivors> Agreement::Decided() const {
  if (decision_[rank_] == 0) {
    return Status(Code::kPeerFailed, "this rank was dropped: the others have gone on without it",
                  {rank_});
  }
  const auto roster = std::make_shared<Roster>();
  Survivors survivors = {roster};
  for (int rank = 0; rank < size(); ++rank) {
    const Departure* departure = DepartureOf(rank);
    survivors.dropped_any |= departure != nullptr && !departure->exited();
    if (decision_[rank] == 0) continue;
    if (rank == rank_) survivors.rank = roster->size();
    Roster::Member member = roster_.members[members_[rank]];
    member.task = roster->size();
    member.unix_address = votes_[rank].next.unix_address;
    member.tcp_address = votes_[rank].next.tcp_address;
    roster->members.push_back(std::move(member));
  }
  roster->crowded = roster_.crowded;
  roster->threads = roster_.threads;
  roster->secret = roster_.secret;
  roster->epoch = roster->members[0].unix_address;
  return survivors;
}

}  // namespace plait
