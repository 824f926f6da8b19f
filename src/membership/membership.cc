#include "membership/membership.h"

#include <fmt/core.h>

#include "base/wording.h"

namespace plait {

Future<> Membership::Start(Options options) {
  options_ = std::move(options);
  return Post<void>([this](Promise<> connected) {
    Open();
    overlay_->Start(std::move(connected));
  });
}

void Membership::Open() {
  const Roster& roster = *options_.roster;
  const int rank = options_.rank;
  // The overlay's verdict on a silent rank must come before a dial gives up, which would look to
  // that rank like this one's death.
  connector_.Open(
      {roster.secret + roster.epoch, 2 * options_.peer_timeout, kProtocolVersion, options_.tls},
      [this](Connection connection) { Accept(std::move(connection)); }, roster.size());
  overlay_ = std::make_unique<Overlay>(
      scheduler_, connector_, roster, rank, options_.peer_timeout,
      Overlay::Listeners{[this](JobEvent event) { Route(std::move(event)); },
                         [this](std::string_view text) {
                           Warn(fmt::format("in group \"{}\", {}", options_.name, text));
                         }});
  activity_query_ = std::make_unique<ActivityQuery>(scheduler_, *overlay_, rank, roster.size(),
                                                    options_.activity);
  links_ = std::make_unique<RankLinks>(
      scheduler_, connector_, *overlay_, roster,
      RankLinks::Options{rank, options_.peer_timeout, options_.hub, options_.ports,
                         std::bind_front(&Membership::Emit, this),
                         std::bind_front(&Membership::Report, this)});
  connector_.OnExhaustion(
      [this, rank](const Status& why) { Report({rank, LinkFailure::kAnyOpening, why}); });
  status_service_ = std::make_unique<StatusService>([this](const StatusService::Answer& answer) {
    activity_query_->Take({}, [this, answer](const std::vector<Activity>& activities) {
      answer(fmt::format("group \"{}\" of {}", options_.name, options_.roster->size()),
             Tabulate(*options_.roster, activities));
    });
  });
}

void Membership::Accept(Connection connection) {
  const auto [purpose, from, to] = connection.introduction;
  if (purpose == Purpose::kStatus && !ended_)
    return status_service_->Serve(std::move(connection.socket));
  if (to != options_.rank || from == to || from < 0 || from >= options_.roster->size()) return;
  if (purpose == Purpose::kOverlay) return overlay_->Accept(std::move(connection));
  links_->Accept(std::move(connection));
}

void Membership::Route(JobEvent event) {
  if (const auto* departure = std::get_if<Departure>(&event)) {
    links_->OnDeparture(departure->rank);
    Emit(std::move(event));
    activity_query_->OnDeparture();
    for (auto& [group, agreement] : agreements_) agreement.OnDeparture();
    return;
  }
  Notice& notice = std::get<Notice>(event);
  if (notice.topic == Notice::Topic::kActivity) return activity_query_->OnNotice(notice);
  if (notice.topic == Notice::Topic::kLinkFailure) return OnLinkFailure(std::move(notice));
  if (notice.topic == Notice::Topic::kAgreement) {
    const std::uint64_t group = Agreement::GroupOf(notice);
    const auto agreement = agreements_.find(group);
    if (agreement != agreements_.end()) return agreement->second.OnNotice(notice);
    early_votes_[group].push_back(notice);
  }
  Emit(std::move(event));
}

void Membership::Report(const LinkFailure& failure) {
  if (ended_) return;
  Notice notice = {options_.rank, Notice::Topic::kLinkFailure, failure.Encode()};
  overlay_->Announce(notice.topic, notice.body);
  OnLinkFailure(std::move(notice));
}

void Membership::OnLinkFailure(Notice notice) {
  const Roster& roster = *options_.roster;
  const std::optional<LinkFailure> failure = LinkFailure::Decode(notice.body, roster.size());
  if (failure && failure->other == LinkFailure::kAnyOpening) {
    overlay_->FailToConnect(
        {failure->why.code(),
         fmt::format("on {}, {}", roster.Describe(failure->rank), failure->why.message()),
         {failure->rank}});
  }
  Emit(std::move(notice));
}

void Membership::Emit(JobEvent event) const {
  if (!ended_) options_.on_event(std::move(event));
}

template <typename T, typename Work>
Future<T> Membership::Post(Work work) {
  auto promise = std::make_shared<Promise<T>>();
  Future<T> future = promise->future();
  scheduler_.Post([promise, work = std::move(work)] { work(std::move(*promise)); });
  return future;
}

void Membership::RequestLink(int peer) {
  scheduler_.Post([this, peer] { links_->Request(peer); });
}

void Membership::AskToDrain(int peer) {
  scheduler_.Post([this, peer] { links_->AskToDrain(peer); });
}

void Membership::Announce(Notice::Topic topic, const std::string& body) {
  scheduler_.Post([this, topic, body] { overlay_->Announce(topic, body); });
}

Future<> Membership::Flush() {
  return Post<void>([this](Promise<> flushed) {
    overlay_->Flush();
    flushed.Set({});
  });
}

void Membership::QueryActivities(Duration max_age) {
  scheduler_.Post([this, max_age] {
    activity_query_->Take(
        max_age, [this](std::vector<Activity> all) { Emit(ActivityEvent{std::move(all)}); });
  });
}

void Membership::Warn(std::string_view text) const {
  options_.warn(fmt::format("{}\nTo look inside, {}", text, HowToLookInside()));
}

std::string Membership::HowToLookInside() const {
  const Roster::Member& own = options_.roster->members[options_.rank];
  return fmt::format("on host {}, run: plait status {}", own.host_name, own.unix_address);
}

Future<Survivors> Membership::AgreeOnSurvivors(const Candidacy& own) {
  return Post<Survivors>([this, own](Promise<Survivors> promise) {
    const std::vector<Notice> earlier = std::move(early_votes_[own.group]);
    early_votes_.erase(own.group);
    agreements_.try_emplace(own.group, *overlay_, *options_.roster, own, earlier,
                            std::move(promise));
  });
}

void Membership::WithAgreement(std::uint64_t group, std::function<void(Agreement&)> use) {
  scheduler_.Post([this, group, use = std::move(use)] {
    if (const auto found = agreements_.find(group); found != agreements_.end()) use(found->second);
  });
}

void Membership::NoteLeft(std::uint64_t group, int rank) {
  WithAgreement(group, [rank](Agreement& agreement) { agreement.OnLeft(rank); });
}

void Membership::GiveUpAgreeing(std::uint64_t group, const Status& why) {
  WithAgreement(group, [why](Agreement& agreement) { agreement.GiveUp(why); });
}

void Membership::WarnOfWhoHasNotAgreed(std::uint64_t group, std::string waiting) {
  WithAgreement(group, [this, waiting = std::move(waiting)](const Agreement& agreement) {
    if (const std::vector<int> missing = agreement.Missing(); !missing.empty())
      Warn(fmt::format("{}, and the call is missing from {}", waiting, NameRanks(missing)));
  });
}

Future<> Membership::Leave(std::string reason, Duration patience) {
  return Post<void>([this, patience, reason = std::move(reason)](Promise<> heard) {
    ended_ = true;
    links_->StopWatching();
    overlay_->Leave(reason, patience, std::move(heard));
  });
}

}  // namespace plait
