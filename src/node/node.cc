#include "node/node.h"

#include <fmt/core.h>

#include "base/wording.h"

namespace plait {

Future<> Node::Start(Options options) {
  options_ = std::move(options);
  const Roster& roster = *options_.roster;
  const int rank = options_.rank;
  // The overlay's verdict on a silent rank must come before a dial gives up, which would look to
  // that rank like this one's death.
  connector_.Open(
      {roster.secret + roster.epoch, 2 * options_.peer_timeout, kProtocolVersion, options_.tls},
      [this](Connection connection) { Accept(std::move(connection)); }, roster.size());
  broker_ = std::make_unique<LinkBroker>(connector_, roster, rank, options_.hub, options_.ports,
                                         [this](NodeEvent event) { Emit(std::move(event)); });
  overlay_ = std::make_unique<Overlay>(
      scheduler_, connector_, roster, rank, options_.peer_timeout,
      Overlay::Listeners{[this](NodeEvent event) { Route(std::move(event)); },
                         [this](std::string_view text) {
                           Warn(fmt::format("in group \"{}\", {}", options_.name, text));
                         }});
  activity_query_ = std::make_unique<ActivityQuery>(scheduler_, *overlay_, rank, roster.size(),
                                                    options_.activity);
  agreement_ = std::make_unique<Agreement>(*overlay_, roster, rank);
  status_service_ = std::make_unique<StatusService>(*activity_query_, roster, options_.name);
  Promise<> promise;
  Future<> connected = promise.future();
  overlay_->Start(std::move(promise));
  return connected;
}

void Node::Accept(Connection connection) {
  const auto [purpose, from, to] = connection.introduction;
  if (purpose == Purpose::kStatus && !ended_)
    return status_service_->Serve(std::move(connection.socket));
  if (to != options_.rank || from == to || from < 0 || from >= options_.roster->size()) return;
  if (purpose == Purpose::kOverlay) {
    overlay_->Accept(std::move(connection));
  } else if (purpose == Purpose::kLink || purpose == Purpose::kKnock) {
    broker_->Accept(std::move(connection));
  }
}

void Node::Route(NodeEvent event) {
  if (const auto* departure = std::get_if<Departure>(&event)) {
    broker_->OnDeparture(departure->rank);
    Emit(std::move(event));
    activity_query_->OnDeparture();
    return agreement_->OnDeparture();
  }
  const Notice& notice = std::get<Notice>(event);
  if (notice.topic == Notice::Topic::kActivity) return activity_query_->OnNotice(notice);
  if (notice.topic == Notice::Topic::kAgreement) return agreement_->OnNotice(notice);
  Emit(std::move(event));
}

void Node::Emit(NodeEvent event) const {
  if (!ended_) options_.on_event(std::move(event));
}

template <typename T, typename Work>
Future<T> Node::Post(Work work) {
  auto promise = std::make_shared<Promise<T>>();
  Future<T> future = promise->future();
  scheduler_.Post([promise, work = std::move(work)] { work(std::move(*promise)); });
  return future;
}

void Node::RequestLink(int peer) {
  scheduler_.Post([this, peer] { broker_->Request(peer); });
}

void Node::Announce(std::string body) {
  scheduler_.Post(
      [this, body = std::move(body)] { overlay_->Announce(Notice::Topic::kAbort, body); });
}

void Node::QueryActivities(Duration max_age) {
  scheduler_.Post([this, max_age] {
    activity_query_->Take(
        max_age, [this](std::vector<Activity> all) { Emit(ActivityEvent{std::move(all)}); });
  });
}

void Node::Warn(std::string_view text) const {
  options_.warn(fmt::format("{}\nTo look inside, {}", text, HowToLookInside()));
}

std::string Node::HowToLookInside() const {
  const Roster::Member& own = options_.roster->members[options_.rank];
  return fmt::format("on host {}, run: plait status {}", own.host_name, own.unix_address);
}

Future<Survivors> Node::AgreeOnSurvivors(Addresses next) {
  return Post<Survivors>([this, next = std::move(next)](Promise<Survivors> promise) {
    agreement_->Join(next, std::move(promise));
  });
}

void Node::GiveUpAgreeing(Status why) {
  scheduler_.Post([this, why = std::move(why)] { agreement_->GiveUp(why); });
}

void Node::WarnOfWhoHasNotAgreed(Duration waited) {
  scheduler_.Post([this, waited] {
    const std::vector<int> missing = agreement_->Missing();
    if (missing.empty()) return;
    Warn(fmt::format(
        "rank {} has waited {:g} s to shrink group \"{}\", and the call is missing from {}",
        options_.rank, Seconds(waited), options_.name, NameRanks(missing)));
  });
}

Future<> Node::Leave(std::string farewell, Duration patience) {
  return Post<void>([this, patience, farewell = std::move(farewell)](Promise<> heard) {
    ended_ = true;
    agreement_->GiveUp({Code::kCancelled, "the group was closed"});
    overlay_->Leave(farewell, patience, std::move(heard));
  });
}

Future<> Node::Retire() {
  return Post<void>([this](Promise<> retired) {
    ended_ = true;
    overlay_->Retire();
    retired.Set({});
  });
}

}  // namespace plait
