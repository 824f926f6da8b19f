#include "membership/applicant.h"

#include "base/wire.h"

namespace plait {

Applicant::Applicant(Platform platform, Handshake::Terms terms)
    : terms_(std::move(terms)),
      connector_(platform),
      admitted_(admission_->future()),  // NOLINT(bugprone-unchecked-optional-access)
      timer_(platform.scheduler) {}

Future<Applicant::Answer> Applicant::Knock(std::span<const std::string> doors) {
  Future<Answer> answer = answer_.emplace().future();
  unanswered_ = doors.size();
  timer_.Start(TickFor(terms_.timeout), [this] { Tick(); });
  for (const std::string& door : doors) {
    Visit& visit = visits_.emplace_back(Visit{door});
    connector_.DialOn(terms_, door, {Purpose::kJoin}, [this, &visit](Result<Connection> opened) {
      if (!opened.ok()) return End(visit, opened.status());
      if (!answer_) return;
      visit.frames = std::make_unique<FrameSocket>(
          std::move(opened->socket),
          [this, &visit](std::string_view frame) { OnFrame(visit, frame); },
          [this, &visit](const Status& why) { End(visit, why); });
    });
  }
  return answer;
}

Future<Applicant::Admission> Applicant::Apply(const Card& card) {
  if (chosen_ != nullptr && chosen_->frames) chosen_->frames->Send(card.Encode());
  return admitted_;
}

void Applicant::OnFrame(Visit& visit, std::string_view frame) {
  const Status garbled(Code::kUnavailable, "it sent what no member would");
  silent_ticks_ = 0;
  if (answer_) {
    const std::optional<Welcome> welcome = Welcome::Decode(frame);
    if (!welcome) return End(visit, garbled);
    chosen_ = &visit;
    for (Visit& other : visits_) {
      if (&other != chosen_) other.frames.reset();
    }
    return std::exchange(answer_, std::nullopt)->Set(Answer{visit.door, *welcome});
  }
  const auto type = WireReader(frame).Get<DoorFrame>();
  if (type == DoorFrame::kPulse) return;
  if (type == DoorFrame::kRosterEntry && entries_.size() < kMostRanks) {
    if (auto entry = Roster::Member::Decode(frame.substr(1)))
      return entries_.push_back(*std::move(entry));
  } else if (std::optional<Ticket> ticket = Ticket::Decode(frame)) {
    const auto size = std::ssize(entries_);
    if (ticket->newcomers > 0 && ticket->newcomers < size && ticket->rank < size &&
        ticket->rank >= size - ticket->newcomers) {
      return OnTicket(visit, *std::move(ticket));
    }
  }
  End(visit, garbled);
}

void Applicant::OnTicket(Visit& visit, Ticket ticket) {
  visit.frames.reset();
  timer_.Stop();
  const auto roster = std::make_shared<Roster>(std::move(ticket.roster));
  roster->members = std::move(entries_);
  roster->secret.insert(0, terms_.secret);
  std::exchange(admission_, std::nullopt)
      ->Set(Admission{std::move(ticket.group), {roster, ticket.rank, false, ticket.newcomers}});
}

void Applicant::End(Visit& visit, const Status& why) {
  const Status cause(why.code() == Code::kMismatch ? Code::kMismatch : Code::kUnavailable,
                     fmt::format("at {}, {}", visit.door, why.message()));
  visit.frames.reset();
  if (&visit == chosen_ && admission_) return std::exchange(admission_, std::nullopt)->Set(cause);
  if (refusal_.code() != Code::kMismatch) refusal_ = cause;
  if (answer_ && --unanswered_ == 0) std::exchange(answer_, std::nullopt)->Set(refusal_);
}

// To leave a door costs nothing, so it does not wait as long as ranks do for each other.
void Applicant::Tick() {
  const Duration tick = TickFor(terms_.timeout);
  if (++silent_ticks_ * tick > std::min(terms_.timeout, kSilenceWarning)) {
    const Status silence(Code::kUnavailable, "there is no answer");
    if (chosen_ != nullptr) return End(*chosen_, silence);
    for (Visit& visit : visits_) visit.frames.reset();
    if (answer_)
      std::exchange(answer_, std::nullopt)
          ->Set(refusal_.code() == Code::kMismatch ? refusal_ : silence);
    return;
  }
  if (chosen_ != nullptr && chosen_->frames)
    chosen_->frames->Send(WireWriter().Put(DoorFrame::kPulse).bytes());
  timer_.Start(tick, [this] { Tick(); });
}

}  // namespace plait
