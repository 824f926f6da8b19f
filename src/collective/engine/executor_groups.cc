// The executor's part in membership: making, shrinking and closing groups, and bringing the job's
// news of a rank to each group that it is in.

#include <fmt/core.h>

#include <numeric>

#include "base/hash.h"
#include "collective/engine/executor.h"

namespace plait {
namespace {

Status WhyToShrink(const GroupState& group) {
  const Status departure = Blame::InGroup(group);
  return {departure.ok() ? Code::kCancelled : Code::kPeerFailed,
          fmt::format("group \"{}\". In that group, {}", group.name,
                      (departure.ok() ? group.ordered.failure : departure).message())};
}

}  // namespace

std::shared_ptr<GroupState> Executor::AddWorld(const std::string& name, Duration timeout) {
  std::vector<int> everybody(roster_->size());
  std::iota(everybody.begin(), everybody.end(), 0);
  auto world = std::make_shared<GroupState>(peers_, *roster_, rank_, 0, name, everybody, timeout);
  groups_.Add(world);
  return world;
}

std::shared_ptr<GroupState> Executor::AddSubgroup(GroupState& parent, const std::string& name,
                                                  std::span<const int> ranks, Duration timeout) {
  std::vector<int> members;
  members.reserve(ranks.size());
  for (const int rank : ranks) members.push_back(parent.members[rank]);
  Hash id;
  id.Add(parent.id).AddAll(name).AddAll(members);
  id.Add(parent.subgroups_made[id.value()]++);
  auto group =
      std::make_shared<GroupState>(peers_, *roster_, rank_, id.value(), name, members, timeout);
  for (const Trouble& trouble : parent.troubles) {
    if (group->rank_of[trouble.rank] >= 0)
      group->troubles.emplace_back(trouble).calls_ended.reset();
  }
  if (const auto failure = groups_.Add(group); failure && group->rank_of[failure->origin] >= 0) {
    FailHere(*group, group->ordered, 0, failure->cause);
  }
  return group;
}

Future<Survivors> Executor::BeginShrinking(GroupState& group, Intent intent) {
  group.shrinking_since = clock_.Now();
  RequestShrinking(group, -1, {});
  const Status fault = Blame::ToShrink(group);
  const Status own(Code::kCancelled, fmt::format("rank {} is shrinking the group", group.rank),
                   {group.rank});
  if (group.ordered.failure.ok())
    Fail(group, group.ordered, group.ordered.ended, fault.ok() ? own : fault);
  std::vector<int> left;
  for (const Trouble& trouble : group.troubles) {
    if (trouble.departure && trouble.departure->how == Departure::How::kLeft)
      left.push_back(group.rank_of[trouble.rank]);
  }
  return control_.AgreeOnSurvivors(
      {group.id, group.members, group.rank, std::move(left), std::move(intent)});
}

bool Executor::DeclineOffers(GroupState& group) {
  group.mailbox.Decline();
  FlushLinks();
  return group.mailbox.has_sends();
}

void Executor::Close(GroupState& group, std::string_view reason, bool last) {
  AbortForClosing(group, reason);
  group.closed = true;
  group.DropMessages();
  RequestShrinking(group, -1, {});
  if (group.shrinking_since != kNever)
    control_.GiveUpAgreeing(group.id, {Code::kCancelled, "the group was closed"});
  CloseNotice closing = {group.id, std::string(reason), group.ordered.ended};
  for (const int peer : peers_.open()) {
    if (group.rank_of[peer] < 0) continue;
    closing.linked.push_back(peer);
    if (!last) peers_.Post(peer, {.group = group.id, .type = kCloseMessage});
  }
  FlushLinks();
  if (group.size() > 1) control_.Announce(Notice::Topic::kGroupClosed, closing.Encode());
}

void Executor::Disconnect() {
  groups_.DropMessages();
  peers_.Clear();
}

void Executor::Handle(JobEvent event) {
  if (const auto* answers = std::get_if<ActivityEvent>(&event)) return OnActivities(*answers);
  if (const auto* request = std::get_if<ShrinkRequest>(&event)) return OnShrinkRequest(*request);
  if (const auto* departure = std::get_if<Departure>(&event)) {
    peers_.OnDeparture(*departure);
    next_review_ = TimePoint::min();
    return OnDeparture(nullptr, *departure);
  }
  if (auto* opened = std::get_if<LinkEvent>(&event)) {
    if (!opened->link.ok()) return OnLinkDown(opened->peer, opened->link.status());
    peers_.OnLink(opened->peer, *std::move(opened->link));
    return ForEachCall(nullptr, [](Operation& operation) { operation.Wake(); });
  }
  const auto* notice = std::get_if<Notice>(&event);
  if (notice == nullptr) return;
  if (notice->topic == Notice::Topic::kAbort) return OnAbort(*notice);
  if (notice->topic == Notice::Topic::kAgreement) return OnVote(*notice);
  if (notice->topic == Notice::Topic::kGroupClosed) {
    if (const auto closing = CloseNotice::Decode(notice->body))
      OnGroupClosed(notice->origin, *closing);
  } else if (const auto failure = LinkFailure::Decode(notice->body, roster_->size())) {
    OnLinkFailure(*failure);
  }
}

template <typename Change>
void Executor::AddTrouble(GroupState* only, int rank, Change change) {
  const auto add = [&](GroupState& group) {
    if (group.rank_of[rank] < 0) return;
    change(group, TroubleOf(group.troubles, rank));
    ForEachCall(&group, [](Operation& operation) { operation.Wake(); });
  };
  if (only != nullptr) return add(*only);
  for (const auto& [id, group] : groups_.all()) add(*group);
}

void Executor::OnDeparture(GroupState* only, const Departure& departure) {
  AddTrouble(only, departure.rank, [&](const GroupState& group, Trouble& trouble) {
    RequestShrinking(group, departure.rank, {});
    if (trouble.departure) return;
    const bool first = !shrink_requests_.empty() && Blame::InGroup(group).ok();
    trouble.departure = departure;
    trouble.departed_at = clock_.Now();
    if (!first) return;
    // A rank may begin to shrink one group on its news from another, and so ahead of this.
    for (const int rank : group.members) {
      if (shrink_requests_.contains({{job_id_, group.id}, rank}))
        RequestShrinking(group, rank, WhyToShrink(group));
    }
  });
}

void Executor::OnCutOff(GroupState* only, int rank, const Status& why) {
  AddTrouble(only, rank, [&](const GroupState& /*group*/, Trouble& trouble) {
    trouble.link_works = only != nullptr && peers_.link(rank) != nullptr &&
                         (trouble.link_works || trouble.link_failure.ok());
    if (!trouble.link_failure.ok()) return;
    trouble.link_failure = why;
    trouble.link_failed_at = clock_.Now();
  });
}

void Executor::OnLinkDown(int rank, const Status& why) {
  if (why.code() == Code::kResourceExhausted) return ReportLinkFailure({rank_, rank, why});
  peers_.OnLinkDown(rank);
  OnCutOff(nullptr, rank, why);
}

void Executor::ReportLinkFailure(const LinkFailure& failure) {
  control_.Announce(Notice::Topic::kLinkFailure, failure.Encode());
  OnLinkFailure(failure);
}

// Other ranks hear of it through the calls that it fails.
void Executor::OnLinkFailure(const LinkFailure& failure) {
  if (failure.other == LinkFailure::kAnyOpening) {
    for (int peer = 0; peer < roster_->size(); ++peer) {
      if (!peers_.Opening(peer) || roster_->KindBetween(rank_, peer) == LinkKind::kInProcess)
        continue;
      if (failure.rank == rank_) ReportLinkFailure({rank_, peer, failure.why});
      if (failure.rank == peer) ReportLinkFailure({peer, rank_, failure.why});
    }
    return;
  }
  if (failure.rank != rank_ && failure.other != rank_) return;
  const int peer = failure.rank == rank_ ? failure.other : failure.rank;
  peers_.OnLinkDown(peer);
  OnCutOff(nullptr, peer, failure.why);
  AddTrouble(nullptr, peer, [&](const GroupState& /*group*/, Trouble& trouble) {
    if (!trouble.verdict && !trouble.departure) trouble.verdict = failure;
  });
}

void Executor::OnGroupClosed(int origin, const CloseNotice& closing) {
  const bool linked = origin != rank_ && std::ranges::count(closing.linked, rank_) > 0;
  if (linked) {
    peers_.Reach(origin);  // Each member of a process must take its own end of their link.
    peers_.CountCloses(origin, 1);
  }
  GroupState* group = groups_.Find(closing.group);
  if (group == nullptr || group->rank_of[origin] < 0) return;
  if (Trouble& trouble = TroubleOf(group->troubles, origin); !trouble.departure) {
    trouble.calls_ended = closing.calls_ended;
    if (group->shrinking_since != kNever) control_.NoteLeft(group->id, group->rank_of[origin]);
  }
  OnDeparture(group, {origin, Departure::How::kLeft, closing.reason});
  if (!linked) OnCutOff(group, origin, {Code::kUnavailable, "it has closed the group"});
}

void Executor::OnVote(const Notice& notice) {
  const GroupState* group = groups_.Find(Agreement::GroupOf(notice));
  if (group == nullptr || group->closed || group->shrinking_since != kNever ||
      group->rank_of[notice.origin] < 0) {
    return;
  }
  if (!shrink_requests_.contains({{job_id_, group->id}, notice.origin}))
    RequestShrinking(*group, notice.origin, WhyToShrink(*group));
}

void Executor::RequestShrinking(const GroupState& group, int rank, const Status& cause) {
  const std::pair name(job_id_, group.id);
  if (cause.ok() &&
      (rank < 0 ? shrink_requests_.empty() : !shrink_requests_.contains({name, rank})))
    return;
  ShrinkRequest request = {name, std::nullopt, cause};
  if (rank >= 0) request.member = roster_->members[rank];
  KeepShrinkRequest(request, rank);
  if (tell_siblings_) tell_siblings_(request);
}

void Executor::OnShrinkRequest(const ShrinkRequest& request) {
  if (!request.member) return KeepShrinkRequest(request, -1);
  const auto identity = [](const Roster::Member& it) {
    return std::tie(it.global_rank, it.pid, it.host_name);
  };
  const auto member = std::ranges::find(roster_->members, identity(*request.member), identity);
  if (member != roster_->members.end())
    KeepShrinkRequest(request, static_cast<int>(member - roster_->members.begin()));
}

void Executor::KeepShrinkRequest(const ShrinkRequest& request, int rank) {
  if (rank < 0) {
    std::erase_if(shrink_requests_,
                  [&](const auto& entry) { return entry.first.first == request.group; });
  } else if (request.cause.ok()) {
    shrink_requests_.erase({request.group, rank});
  } else {
    if (shrink_requests_.empty()) shrink_request_checked_ = clock_.Now();
    shrink_requests_[{request.group, rank}] = request.cause;
    next_deadline_ = TimePoint::min();
  }
}

}  // namespace plait
