#include "membership/agreement.h"

#include <fmt/core.h>

#include "base/wire.h"
#include "base/wording.h"

namespace plait {
namespace {

std::string EncodeNewcomers(std::span<const Roster::Member> newcomers) {
  WireWriter writer;
  for (const Roster::Member& newcomer : newcomers) writer.PutString(newcomer.Encode());
  return writer.bytes();
}

std::vector<Roster::Member> DecodeNewcomers(std::string_view bytes) {
  std::vector<Roster::Member> newcomers;
  for (WireReader reader(bytes);;) {
    std::optional<Roster::Member> newcomer = Roster::Member::Decode(reader.GetString());
    if (!newcomer) return newcomers;
    newcomers.push_back(*std::move(newcomer));
  }
}

void AddNewcomer(Roster& roster, Roster::Member newcomer) {
  const auto& members = roster.members;
  const auto neighbour = std::ranges::find(members, newcomer.host_id, &Roster::Member::host_id);
  newcomer.host = neighbour != members.end()
                      ? neighbour->host
                      : std::ranges::max(members, {}, &Roster::Member::host).host + 1;
  newcomer.task = roster.size();
  newcomer.global_rank = roster.global_ranks_used++;
  roster.members.push_back(std::move(newcomer));
}

}  // namespace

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
      intent_(std::move(own.intent)),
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
  if (step == Step::kFollow) {
    const auto& [next, newcomers] = intent_;
    writer.PutString(next.unix_address).PutString(next.tcp_address).Put(newcomers.has_value());
    if (newcomers) writer.PutString(EncodeNewcomers(*newcomers));
  }
  overlay_.Announce(Notice::Topic::kAgreement, writer.bytes());
  Note(members_[rank_], writer.bytes());
}

void Agreement::Note(int job_rank, std::string_view body) {
  WireReader reader(body);
  reader.Get<std::uint64_t>();
  const auto step = reader.Get<Step>();
  const int leader = reader.Get<std::int32_t>();
  const std::string_view members = reader.GetString();
  Intent intent;
  if (step == Step::kFollow) {
    intent.next = {std::string(reader.GetString()), std::string(reader.GetString())};
    if (reader.Get<bool>()) intent.newcomers = DecodeNewcomers(reader.GetString());
  }
  if (!reader.Finished() || !rank_of_.contains(job_rank)) return;
  const int origin = rank_of_[job_rank];
  const bool whole = std::ssize(members) >= size();
  if (step == Step::kFollow) {
    votes_[origin].follows = leader;
    votes_[origin].intent = std::move(intent);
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
    Say(Step::kPropose, leader, proposal_.empty() ? FreshProposal() : proposal_);
  }
  if (proposer_ == leader && votes_[rank_].accepted != leader) Say(Step::kAccept, leader);
  if (leader == rank_ && AllWhoRemain(&Vote::accepted, leader)) {
    Say(Step::kDecide, leader, proposal_);
    Finish(Decided());
  }
}

// A rank that only shrinks the group is not ready to meet a newcomer.
std::string Agreement::FreshProposal() const {
  std::string members;
  std::vector<Roster::Member> newcomers;
  bool all_grow = true;
  for (int rank = 0; rank < size(); ++rank) {
    members.push_back(DepartureOf(rank) == nullptr ? '\1' : '\0');
    if (members.back() == 0) continue;
    const auto& waiting = votes_[rank].intent.newcomers;
    all_grow &= waiting.has_value();
    if (waiting) newcomers.insert(newcomers.end(), waiting->begin(), waiting->end());
  }
  const std::size_t room = std::min<std::size_t>(kMostNewcomers, kMostRanks - size());
  newcomers.resize(all_grow ? std::min(newcomers.size(), room) : 0);
  return members + EncodeNewcomers(newcomers);
}

Status Agreement::CheckQuorum() const {
  int remaining = 0;
  std::vector<int> lost;
  bool has_lowest = false;
  for (int rank = 0; rank < size(); ++rank) {
    if (const Departure* departure = DepartureOf(rank); departure == nullptr) {
      has_lowest |= lost.empty();
      ++remaining;
    } else if (!departure->exited() || overlay_.MayHaveHeirs(members_[rank])) {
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
    if (departure != nullptr && !departure->exited()) survivors.dropped.push_back(members_[rank]);
    if (decision_[rank] == 0) continue;
    if (rank == rank_) survivors.rank = roster->size();
    Roster::Member member = roster_.members[members_[rank]];
    member.task = roster->size();
    member.unix_address = votes_[rank].intent.next.unix_address;
    member.tcp_address = votes_[rank].intent.next.tcp_address;
    roster->members.push_back(std::move(member));
  }
  roster->global_ranks_used =
      std::max(roster_.global_ranks_used,
               std::ranges::max(roster_.members, {}, &Roster::Member::global_rank).global_rank + 1);
  for (Roster::Member& newcomer : DecodeNewcomers(std::string_view(decision_).substr(size()))) {
    AddNewcomer(*roster, std::move(newcomer));
    ++survivors.newcomers;
  }
  roster->crowded = roster_.crowded;
  roster->threads = roster_.threads;
  roster->secret = roster_.secret;
  roster->epoch = roster->members[0].unix_address;
  return survivors;
}

}  // namespace plait
