#include "membership/join_service.h"

#include "base/try.h"
#include "base/wire.h"

namespace plait {

JoinService::JoinService(Platform platform, Handshake::Terms terms, JoinOffer offer)
    : terms_(std::move(terms)),
      offer_(std::move(offer)),
      connector_(platform),
      timer_(platform.scheduler) {}

Result<std::string> JoinService::Listen(std::string_view address) {
  PLAIT_TRY(std::string bound, connector_.Listen(address));
  connector_.Open(terms_, std::bind_front(&JoinService::Accept, this), kMostNewcomers);
  return bound;
}

void JoinService::Accept(Connection connection) {
  if (connection.introduction.purpose != Purpose::kJoin) return;
  if (candidates_.empty()) timer_.Start(TickFor(terms_.timeout), [this] { Tick(); });
  const std::uint64_t id = ++last_candidate_;
  Candidate& candidate = candidates_[id];
  candidate.frames = std::make_unique<FrameSocket>(
      std::move(connection.socket), [this, id](std::string_view frame) { OnFrame(id, frame); },
      [this, id](const Status& /*why*/) { Dismiss(id); });
  candidate.frames->Send(offer_.Encode());
}

void JoinService::OnFrame(std::uint64_t id, std::string_view frame) {
  Candidate& candidate = candidates_.at(id);
  candidate.silent_ticks = 0;
  if (WireReader(frame).Get<JoinFrame>() != JoinFrame::kHeartbeat) {
    const bool expected = !candidate.request && !candidate.admitted;
    candidate.request = JoinRequest::Decode(frame);
    if (!expected || !candidate.request || candidate.request->reach < offer_.reach)
      return Dismiss(id);
  }
  if (candidate.request && candidate.request->reach > wanted()) Review();
}

void JoinService::Dismiss(std::uint64_t id) {
  candidates_.erase(id);
  Review();
}

void JoinService::Tick() {
  const Duration tick = TickFor(terms_.timeout);
  for (auto& [id, candidate] : candidates_) {
    ++candidate.silent_ticks;
    candidate.frames->Send(WireWriter().Put(JoinFrame::kHeartbeat).bytes());
  }
  std::erase_if(candidates_,
                [&](auto& it) { return it.second.silent_ticks * tick > terms_.timeout; });
  Review();
  if (!candidates_.empty()) timer_.Start(tick, [this] { Tick(); });
}

void JoinService::Review() {
  Reach widest = Reach::kNowhere;
  for (const auto& [id, candidate] : candidates_) {
    if (candidate.request && Ready(candidate)) widest = std::max(widest, candidate.request->reach);
  }
  wanted_.store(widest, std::memory_order_relaxed);
}

std::vector<Roster::Member> JoinService::Newcomers(Reach reach) const {
  std::vector<Roster::Member> newcomers;
  for (const auto& [id, candidate] : candidates_) {
    if (candidate.request && Ready(candidate) && candidate.request->reach >= reach &&
        newcomers.size() < kMostNewcomers)
      newcomers.push_back(candidate.request->member);
  }
  return newcomers;
}

void JoinService::BeginEpoch(const std::string& group, const Survivors& survivors,
                             JoinOffer offer) {
  offer_ = std::move(offer);
  const Roster& roster = *survivors.roster;
  JoinGrant grant = {group, roster, 0, survivors.newcomers};
  grant.roster.members.clear();
  grant.roster.secret.erase(0, terms_.secret.size());
  for (grant.rank = roster.size() - survivors.newcomers; grant.rank < roster.size(); ++grant.rank) {
    for (auto& [id, candidate] : candidates_) {
      if (!candidate.request ||
          candidate.request->member.unix_address != roster.members[grant.rank].unix_address)
        continue;
      for (const Roster::Member& member : roster.members)
        candidate.frames->Queue(
            WireWriter().Put(JoinFrame::kRosterEntry).PutRaw(member.Encode()).bytes());
      candidate.frames->Send(grant.Encode());
      candidate.request.reset();
      candidate.admitted = true;
    }
  }
  std::erase_if(candidates_, [](const auto& it) { return !it.second.admitted; });
  Review();
}

}  // namespace plait
