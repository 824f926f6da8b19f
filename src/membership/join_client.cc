#include "membership/join_client.h"

#include "base/wire.h"

namespace plait {

JoinClient::JoinClient(Platform platform, Handshake::Terms terms)
    : terms_(std::move(terms)),
      connector_(platform),
      admitted_(admission_->future()),  // NOLINT(bugprone-unchecked-optional-access)
      timer_(platform.scheduler) {}

Future<JoinClient::Answer> JoinClient::Dial(std::span<const std::string> addresses) {
  Future<Answer> answer = answer_.emplace().future();
  unanswered_ = addresses.size();
  timer_.Start(TickFor(terms_.timeout), [this] { Tick(); });
  for (const std::string& address : addresses) {
    Attempt& attempt = attempts_.emplace_back(Attempt{address});
    connector_.DialOn(terms_, address, {Purpose::kJoin},
                      [this, &attempt](Result<Connection> opened) {
                        if (!opened.ok()) return End(attempt, opened.status());
                        if (!answer_) return;
                        attempt.frames = std::make_unique<FrameSocket>(
                            std::move(opened->socket),
                            [this, &attempt](std::string_view frame) { OnFrame(attempt, frame); },
                            [this, &attempt](const Status& why) { End(attempt, why); });
                      });
  }
  return answer;
}

Future<JoinClient::Admission> JoinClient::Apply(const JoinRequest& request) {
  if (chosen_ != nullptr && chosen_->frames) chosen_->frames->Send(request.Encode());
  return admitted_;
}

void JoinClient::OnFrame(Attempt& attempt, std::string_view frame) {
  const Status garbled(Code::kUnavailable, "it sent what no member would");
  silent_ticks_ = 0;
  if (answer_) {
    const std::optional<JoinOffer> offer = JoinOffer::Decode(frame);
    if (!offer) return End(attempt, garbled);
    chosen_ = &attempt;
    for (Attempt& other : attempts_) {
      if (&other != chosen_) other.frames.reset();
    }
    return std::exchange(answer_, std::nullopt)->Set(Answer{attempt.address, *offer});
  }
  const auto type = WireReader(frame).Get<JoinFrame>();
  if (type == JoinFrame::kHeartbeat) return;
  if (type == JoinFrame::kRosterEntry && entries_.size() < kMostRanks) {
    if (auto entry = Roster::Member::Decode(frame.substr(1)))
      return entries_.push_back(*std::move(entry));
  } else if (std::optional<JoinGrant> grant = JoinGrant::Decode(frame)) {
    const auto size = std::ssize(entries_);
    if (grant->newcomers > 0 && grant->newcomers < size && grant->rank < size &&
        grant->rank >= size - grant->newcomers) {
      return OnGrant(attempt, *std::move(grant));
    }
  }
  End(attempt, garbled);
}

void JoinClient::OnGrant(Attempt& attempt, JoinGrant grant) {
  attempt.frames.reset();
  timer_.Stop();
  const auto roster = std::make_shared<Roster>(std::move(grant.roster));
  roster->members = std::move(entries_);
  roster->secret.insert(0, terms_.secret);
  std::exchange(admission_, std::nullopt)
      ->Set(Admission{std::move(grant.group), {roster, grant.rank, {}, grant.newcomers}});
}

void JoinClient::End(Attempt& attempt, const Status& why) {
  const Status cause(why.code() == Code::kMismatch ? Code::kMismatch : Code::kUnavailable,
                     fmt::format("at {}, {}", attempt.address, why.message()));
  attempt.frames.reset();
  if (&attempt == chosen_ && admission_) return std::exchange(admission_, std::nullopt)->Set(cause);
  if (refusal_.code() != Code::kMismatch) refusal_ = cause;
  if (answer_ && --unanswered_ == 0) std::exchange(answer_, std::nullopt)->Set(refusal_);
}

// To leave a member costs nothing, so it does not wait as long as ranks do for each other.
void JoinClient::Tick() {
  const Duration tick = TickFor(terms_.timeout);
  if (++silent_ticks_ * tick > std::min(terms_.timeout, kSilenceWarning)) {
    const Status silence(Code::kUnavailable, "there is no answer");
    if (chosen_ != nullptr) return End(*chosen_, silence);
    for (Attempt& attempt : attempts_) attempt.frames.reset();
    if (answer_)
      std::exchange(answer_, std::nullopt)
          ->Set(refusal_.code() == Code::kMismatch ? refusal_ : silence);
    return;
  }
  if (chosen_ != nullptr && chosen_->frames)
    chosen_->frames->Send(WireWriter().Put(JoinFrame::kHeartbeat).bytes());
  timer_.Start(tick, [this] { Tick(); });
}

}  // namespace plait
