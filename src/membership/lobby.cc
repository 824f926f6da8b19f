#include "membership/lobby.h"

#include "base/try.h"
#include "base/wire.h"

namespace plait {

Lobby::Lobby(Platform platform, Handshake::Terms terms, Welcome welcome)
    : terms_(std::move(terms)),
      welcome_(std::move(welcome)),
      connector_(platform),
      timer_(platform.scheduler) {}

Result<std::string> Lobby::Listen(std::string_view address) {
  PLAIT_TRY(std::string bound, connector_.Listen(address));
  connector_.Open(terms_, std::bind_front(&Lobby::Accept, this), kMostNewcomers);
  return bound;
}

void Lobby::Accept(Connection connection) {
  if (connection.introduction.purpose != Purpose::kJoin) return;
  if (guests_.empty()) timer_.Start(TickFor(terms_.timeout), [this] { Tick(); });
  const std::uint64_t id = ++last_guest_;
  Guest& guest = guests_[id];
  guest.frames = std::make_unique<FrameSocket>(
      std::move(connection.socket), [this, id](std::string_view frame) { OnFrame(id, frame); },
      [this, id](const Status& /*why*/) { Dismiss(id); });
  guest.frames->Send(welcome_.Encode());
}

void Lobby::OnFrame(std::uint64_t id, std::string_view frame) {
  Guest& guest = guests_.at(id);
  guest.silent_ticks = 0;
  if (WireReader(frame).Get<DoorFrame>() != DoorFrame::kPulse) {
    const bool expected = !guest.card && !guest.admitted;
    guest.card = Card::Decode(frame);
    if (!expected || !guest.card || guest.card->reach < welcome_.reach) return Dismiss(id);
  }
  if (guest.card && guest.card->reach > wanted()) Review();
}

void Lobby::Dismiss(std::uint64_t id) {
  guests_.erase(id);
  Review();
}

void Lobby::Tick() {
  const Duration tick = TickFor(terms_.timeout);
  for (auto& [id, guest] : guests_) {
    ++guest.silent_ticks;
    guest.frames->Send(WireWriter().Put(DoorFrame::kPulse).bytes());
  }
  std::erase_if(guests_, [&](auto& it) { return it.second.silent_ticks * tick > terms_.timeout; });
  Review();
  if (!guests_.empty()) timer_.Start(tick, [this] { Tick(); });
}

void Lobby::Review() {
  Reach widest = Reach::kNowhere;
  for (const auto& [id, guest] : guests_) {
    if (guest.card && Ready(guest)) widest = std::max(widest, guest.card->reach);
  }
  wanted_.store(widest, std::memory_order_relaxed);
}

std::vector<Roster::Member> Lobby::Newcomers(Reach reach) const {
  std::vector<Roster::Member> newcomers;
  for (const auto& [id, guest] : guests_) {
    if (guest.card && Ready(guest) && guest.card->reach >= reach &&
        newcomers.size() < kMostNewcomers)
      newcomers.push_back(guest.card->member);
  }
  return newcomers;
}

void Lobby::BeginEpoch(const std::string& group, const Survivors& survivors, Welcome welcome) {
  welcome_ = std::move(welcome);
  const Roster& roster = *survivors.roster;
  Ticket ticket = {group, roster, 0, survivors.newcomers};
  ticket.roster.members.clear();
  ticket.roster.secret.erase(0, terms_.secret.size());
  for (ticket.rank = roster.size() - survivors.newcomers; ticket.rank < roster.size();
       ++ticket.rank) {
    for (auto& [id, guest] : guests_) {
      if (!guest.card ||
          guest.card->member.unix_address != roster.members[ticket.rank].unix_address)
        continue;
      for (const Roster::Member& member : roster.members)
        guest.frames->Queue(
            WireWriter().Put(DoorFrame::kRosterEntry).PutRaw(member.Encode()).bytes());
      guest.frames->Send(ticket.Encode());
      guest.card.reset();
      guest.admitted = true;
    }
  }
  std::erase_if(guests_, [](const auto& it) { return !it.second.admitted; });
  Review();
}

}  // namespace plait
