#include "calls/agent.h"

#include <algorithm>

#include "base/hash.h"

namespace plait::calls {
namespace {

using Kind = Envelope::Kind;
using Role = Envelope::Role;

// A response is cheapest if the thread that waits for it takes it. After this, the pool does.
constexpr Duration kTimeToTake = std::chrono::milliseconds(10);
constexpr int kBeatsPerTimeout = 4;
// More than those, so that the heartbeats' verdict on a frozen worker comes first.
constexpr int kMostSilentBeats = 6;

std::uint64_t TopicOf(const std::string& inbox) { return std::hash<std::string>()(inbox); }

std::uint64_t BytesOf(const Envelope& envelope) {
  std::uint64_t bytes = 0;
  for (const Buffer& buffer : envelope.buffers) bytes += buffer.bytes().size();
  return bytes;
}

Envelope Failure(Status error) { return {.kind = Kind::kResponse, .error = std::move(error)}; }

}  // namespace

Status Agent::Closed() { return {Code::kCancelled, "RPC has been shut down on this worker"}; }

void Agent::OnMesh(std::function<void(Mesh&)> task) {
  if (stopped()) return;
  node_->platform().scheduler.Post([mesh = mesh_.get(), task = std::move(task)] { task(*mesh); });
}

References::Hooks Agent::ReferenceHooks() {
  return {.tell =
              [this](PeerId to, const std::string& note) PLAIT_UNCHECKED {
                if (!lost_.contains(to)) Send(to, {.kind = Kind::kNote, .name = note}, 0);
              },
          .on_freed =
              [this](const Reference& reference) PLAIT_UNCHECKED {
                Enqueue(Lane::kOwn, {Work::Kind::kFreed, 0, self_, {.subject = reference}});
              },
          .on_abandoned = [this](const Reference& it) PLAIT_UNCHECKED { RunParked(it); },
          .on_rumour =
              [this](PeerId peer, PeerId witness) PLAIT_UNCHECKED {
                const std::string fate = fmt::format("has lost its connection to worker \"{}\"",
                                                     directory_.At(witness).card.name);
                OnMesh([peer, fate](Mesh& mesh) { mesh.Suspect(peer, fate); });
              }};
}

// Links.

EnvelopeStream& Agent::StreamTo(PeerId peer) {
  std::unique_ptr<EnvelopeStream>& stream = peers_[peer].stream;
  if (!stream) {
    stream = std::make_unique<EnvelopeStream>(
        [this](Loan loan) PLAIT_UNCHECKED { Enqueue(Lane::kOwn, {Work::Kind::kReturned, loan}); });
    OnMesh([peer](Mesh& mesh) { mesh.OpenLink(peer); });
  }
  return *stream;
}

void Agent::Send(PeerId to, Envelope envelope, Loan loan) {
  if (to != self_ && !lost_.contains(to)) {
    EnvelopeStream& stream = StreamTo(to);
    stream.Queue(envelope, loan);
    for (const Reference& reference : envelope.references) references_->Share(reference, to);
    stream.Flush();
    if (stream.backlogged()) AfterSending(true);
    return;
  }
  if (loan != 0) Enqueue(Lane::kOwn, {Work::Kind::kReturned, loan});
  if (to != self_) return;
  for (Buffer& buffer : envelope.buffers) {
    std::optional<Buffer> copy = Buffer::CopyOf(buffer.bytes());
    if (!copy) envelope.error = OutOfMemory("a message to this worker itself");
    if (copy) buffer = *std::move(copy);
  }
  if (!envelope.error.ok()) envelope.buffers.clear();
  Deliver(self_, std::move(envelope));
}

bool Agent::PollPeer(PeerId id, Peer& peer) {
  const bool moved = peer.stream->Poll(arrived_);
  for (Envelope& envelope : arrived_) {
    if (envelope.kind == Kind::kNote && !references_->OnNote(id, envelope.name))
      Suspect(id, peer, "a note on it was malformed");
    Deliver(id, std::move(envelope));
  }
  arrived_.clear();
  if (!peer.stream->broken().ok()) Suspect(id, peer, peer.stream->broken().message());
  return moved;
}

bool Agent::PollLinks() {
  bool moved = false;
  for (auto& [id, peer] : peers_) moved |= PollPeer(id, peer);
  return moved;
}

void Agent::ListLinks(std::vector<Link*>& links) {
  for (const auto& [id, peer] : peers_) {
    if (peer.stream->link() != nullptr && peer.stream->broken().ok())
      links.push_back(peer.stream->link());
  }
}

// A firewall may drop one connection and leave the other, which carries the heartbeats.
void Agent::Beat() {
  for (auto& [id, peer] : peers_) {
    EnvelopeStream& stream = *peer.stream;
    if (stream.link() == nullptr || stream.link()->kind() == "shm") continue;
    if (!stream.backlogged()) Send(id, {.kind = Kind::kBeat}, 0);
    const bool heard = std::exchange(peer.heard, stream.heard()) != stream.heard();
    peer.silent_beats = heard ? 0 : peer.silent_beats + 1;
    if (peer.silent_beats < kMostSilentBeats) continue;
    const double seconds = Seconds(settings_.peer_timeout) * kMostSilentBeats / kBeatsPerTimeout;
    Suspect(id, peer, fmt::format("nothing came on it for {:g} s", seconds));
  }
}

void Agent::Suspect(PeerId id, Peer& peer, std::string_view why) {
  if (std::exchange(peer.suspected, true)) return;
  const std::string fate = fmt::format("has lost its link to worker \"{}\": {}", card_.name, why);
  OnMesh([id, fate](Mesh& mesh) { mesh.Suspect(id, fate); });
}

void Agent::OnLost(PeerId id, const Status& fate) {
  lost_[id] = fate;
  if (const auto peer = peers_.find(id); peer != peers_.end()) {
    // What it sent before still counts. The bound is for one that lives, and goes on sending.
    constexpr int kMostPolls = 4096;
    for (int poll = 0; poll < kMostPolls && PollPeer(id, peer->second); ++poll) continue;
    peers_.erase(peer);
  }
  references_->OnLost(id);
  Enqueue(Lane::kOwn, {Work::Kind::kLost, 0, id});
  std::vector<std::uint64_t> failed;
  for (const auto& [call, pending] : calls_) {
    if (pending.to == id) failed.push_back(call);
  }
  std::ranges::sort(failed);
  for (const std::uint64_t call : failed) Complete(call, Failure(fate));
  for (const auto& [name, inbox] : inboxes_) OnPost(id, name, {.kind = Kind::kPost, .error = fate});
  Notify(kAnyChange);
}

bool Agent::IsLost(PeerId peer) {
  if (inherited()) return true;
  const Visit visit(*this);
  return lost_.contains(peer);
}

void Agent::Deliver(PeerId from, Envelope envelope) {
  for (const Reference& reference : envelope.references) references_->OnReceived(reference, from);
  if (from != self_ && envelope.error.code() == Code::kResourceExhausted &&
      !envelope.error.derived()) {
    envelope.error = {Code::kResourceExhausted,
                      fmt::format("on {}, {}", card_.Describe(), envelope.error.message()),
                      {card_.rank},
                      true};
  }
  if (envelope.kind == Kind::kRequest || envelope.kind == Kind::kOwnRequest) {
    OnRequest(from, std::move(envelope));
  } else if (envelope.kind == Kind::kResponse) {
    const std::uint64_t call = envelope.call;
    Complete(call, std::move(envelope));
  } else if (envelope.kind == Kind::kPost || envelope.kind == Kind::kOpeningPost) {
    const std::string inbox = std::exchange(envelope.name, {});
    OnPost(from, inbox, std::move(envelope));
  }
}

void Agent::Discard(const Envelope& envelope) {
  for (const Reference& reference : envelope.references) references_->Drop(reference);
}

TimePoint Agent::OnTime(TimePoint now) {
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    const std::uint64_t call = deadlines_.begin()->second;
    const PendingCall& pending = calls_.at(call);
    const Card callee = directory_.At(pending.to).card;
    Complete(call, Failure({Code::kDeadlineExceeded,
                            fmt::format("the RPC ran for more than its timeout of {:g} s on {}. "
                                        "`plait status {}` shows what each worker is doing",
                                        Seconds(pending.delivery.timeout), callee.Describe(),
                                        card_.unix_address),
                            {callee.rank}}));
  }
  while (!untaken_.empty() &&
         (untaken_.front().first <= now || !calls_.contains(untaken_.front().second))) {
    const std::uint64_t call = untaken_.Pop().second;
    if (calls_.contains(call)) Enqueue(Lane::kOwn, {Work::Kind::kResult, call});
    if (untaken_.empty()) Notify(kAnyChange);
  }
  if (now >= next_beat_) {
    next_beat_ = now + settings_.peer_timeout / kBeatsPerTimeout;
    Beat();
  }
  return std::min({next_beat_, deadlines_.empty() ? kNever : deadlines_.begin()->first,
                   untaken_.empty() ? kNever : untaken_.front().first});
}

std::uint64_t Agent::BeginSpan(Span::Kind kind, PeerId caller, std::uint64_t call,
                               const Envelope& request) const {
  if (tracer_ == nullptr) return 0;
  return tracer_->Begin({.scope = trace_scope_,
                         .step = call,
                         .flow = Hash().Add(trace_scope_).Add(caller).Add(call).value(),
                         .bytes = BytesOf(request),
                         .kind = kind},
                        request.name);
}

// Calls.

Status Agent::Call(PeerId to, Envelope request, Loan loan, const Delivery& delivery) {
  if (inherited()) return Closed();
  const Visit visit(*this);
  if (stopped()) return Closed();
  const std::uint64_t call = request.call;
  if (call != 0) {
    const TimePoint now = SystemClock().Now();
    calls_[call] = {.to = to,
                    .name = request.name,
                    .began = now,
                    .delivery = delivery,
                    .span = BeginSpan(Span::Kind::kRequest, self_, call, request)};
    ++calls_made_;
    ++unanswered_;
    if (const TimePoint deadline = Later(now, delivery.timeout); deadline != kNever) {
      deadlines_.emplace_hint(deadlines_.end(), deadline, call);
      WakeAt(deadline);
    }
  }
  Send(to, std::move(request), loan);
  if (const auto lost = lost_.find(to); lost != lost_.end()) Complete(call, Failure(lost->second));
  if (loan == 0) AfterSending(false);
  if (delivery.announced) Glance();
  return {};
}

void Agent::Complete(std::uint64_t call, Envelope response) {
  const auto entry = calls_.find(call);
  if (entry == calls_.end() || entry->second.response) return Discard(response);
  PendingCall& pending = entry->second;
  deadlines_.erase({Later(pending.began, pending.delivery.timeout), call});
  if (--unanswered_ == 0) Notify(kAnyChange);
  if (!response.error.ok()) response.error = response.error.WithContext(pending.name + " failed");
  if (pending.span != 0) tracer_->End(pending.span, response.error, BytesOf(response));
  response.call = call;
  if (pending.abandoned || !pending.delivery.inbox.empty()) {
    pending.abandoned ? Discard(response)
                      : OnPost(pending.to, pending.delivery.inbox, std::move(response));
    calls_.erase(entry);
    return;
  }
  pending.response = std::move(response);
  Notify(call);
  if (pending.hurried) {
    Enqueue(Lane::kOwn, {Work::Kind::kResult, call});
  } else if (pending.delivery.announced) {
    untaken_.Push({SystemClock().Now() + kTimeToTake, call});
    WakeAt(untaken_.front().first);
  }
}

std::optional<Arrival> Agent::TakeResponse(std::uint64_t call, TimePoint until, bool eager) {
  if (inherited()) return Arrival{self_, Failure(Closed())};
  const Visit visit(*this);
  const auto done = [this, call] {
    mutex_.AssertHeld();
    const auto entry = calls_.find(call);
    return entry == calls_.end() || entry->second.response;
  };
  if (!Await(call, done, until, eager) && !stopped()) return std::nullopt;
  auto entry = calls_.extract(call);
  if (!entry) return Arrival{self_, Failure({Code::kFailedPrecondition, "it has been taken"})};
  PendingCall& pending = entry.mapped();
  return Arrival{pending.to, pending.response
                                 ? *std::move(pending.response)
                                 : Failure(Closed().WithContext(pending.name + " failed"))};
}

void Agent::Hurry(std::uint64_t call) {
  if (inherited()) return;
  const Visit visit(*this);
  const auto entry = calls_.find(call);
  if (entry == calls_.end() || std::exchange(entry->second.hurried, true)) return;
  if (entry->second.response) Enqueue(Lane::kOwn, {Work::Kind::kResult, call});
}

void Agent::Abandon(std::uint64_t call) {
  if (inherited()) return;
  const Visit visit(*this);
  const auto entry = calls_.find(call);
  if (entry == calls_.end() || stopped()) return;
  entry->second.abandoned = true;
  if (!entry->second.response) return;
  Discard(*entry->second.response);
  calls_.erase(entry);
}

// Requests.

void Agent::OnRequest(PeerId from, Envelope request) {
  const Reference subject = request.subject;
  if (request.role != Role::kNone && (subject.owner != self_ || request.call == 0)) return;
  if (request.role == Role::kCreates) references_->OnCreation(subject);
  if (request.role == Role::kUses) references_->OnReceived(subject, from);
  const std::uint64_t number = request.call == 0 ? 0 : ++last_request_;
  if (number != 0) requests_[number] = {from, request.call, request.name, request.role, subject};
  if (leaving_ && request.kind == Kind::kRequest && request.error.ok())
    request.error = {Code::kPeerFailed, card_.Describe() + " is shutting down", {card_.rank}};
  const bool parks = request.role == Role::kUses && !references_->Settled(subject);
  const Lane lane = request.kind == Kind::kRequest ? Lane::kRequests : Lane::kOwn;
  Work work = {Work::Kind::kRequest, number, from, std::move(request)};
  parks ? void(parked_.emplace(subject, std::move(work))) : Enqueue(lane, std::move(work));
}

void Agent::RunParked(const Reference& reference) {
  const auto [first, last] = parked_.equal_range(reference);
  for (auto it = first; it != last; ++it) {
    const Lane lane = it->second.envelope.kind == Kind::kRequest ? Lane::kRequests : Lane::kOwn;
    Enqueue(lane, std::move(it->second));
  }
  parked_.erase(first, last);
}

void Agent::OnTaken(Work& work) {
  if (work.kind != Work::Kind::kRequest || work.number == 0) return;
  Request& request = requests_.at(work.number);
  request.began = SystemClock().Now();
  request.span = BeginSpan(Span::Kind::kService, request.from, request.call, work.envelope);
}

void Agent::Reply(std::uint64_t number, Envelope response, Loan loan, bool raised) {
  if (inherited()) return;
  const Visit visit(*this);
  const auto entry = requests_.find(number);
  if (entry == requests_.end() || stopped()) return;
  const Request& request = entry->second;
  if (request.span != 0) {
    tracer_->End(request.span, raised ? Status(Code::kInvalidArgument, "") : Status(),
                 BytesOf(response));
  }
  response.kind = Kind::kResponse;
  response.call = request.call;
  Send(request.from, std::move(response), loan);
  if (request.role == Role::kCreates) {
    references_->Settle(request.subject);
    RunParked(request.subject);
  }
  if (request.role != Role::kNone) references_->Drop(request.subject);
  requests_.erase(number);
  if (leaving_) Notify(kAnyChange);
  if (loan == 0) AfterSending(false);
}

// Inboxes.

Status Agent::Post(PeerId to, Envelope post, Loan loan) {
  if (inherited()) return Closed();
  const Visit visit(*this);
  if (stopped()) return Closed();
  Send(to, std::move(post), loan);
  if (loan == 0) AfterSending(false);
  return {};
}

void Agent::Announce(const std::string& inbox, const std::string& text) {
  if (inherited()) return;
  const Visit visit(*this);
  OnMesh([inbox, text](Mesh& mesh) { mesh.Announce(inbox, text); });
}

void Agent::OnPost(PeerId from, const std::string& inbox, Envelope post) {
  if (post.kind != Kind::kOpeningPost && !inboxes_.contains(inbox)) return Discard(post);
  inboxes_[inbox].arrivals.Push({from, std::move(post)});
  Notify(TopicOf(inbox));
}

void Agent::OpenInbox(const std::string& inbox) {
  if (inherited()) return;
  const Visit visit(*this);
  if (!stopped()) inboxes_[inbox];
}

std::optional<Arrival> Agent::Receive(const std::string& inbox, TimePoint until, bool eager) {
  if (inherited()) return Arrival{self_, Failure(Closed())};
  const Visit visit(*this);
  const auto find = [&]() PLAIT_UNCHECKED {
    const auto entry = inboxes_.find(inbox);
    return entry == inboxes_.end() ? nullptr : &entry->second;
  };
  const auto done = [&find] { return find() == nullptr || !find()->arrivals.empty(); };
  if (Inbox* open = find()) ++open->waiters;
  Await(TopicOf(inbox), done, until, eager);
  Inbox* open = find();
  if (stopped()) return Arrival{self_, Failure(Closed())};
  if (open == nullptr) return Arrival{self_, Failure({Code::kCancelled, inbox + " has ended"})};
  --open->waiters;
  return open->arrivals.empty() ? std::nullopt : std::optional(open->arrivals.Pop());
}

void Agent::CloseInbox(const std::string& inbox) {
  if (inherited()) return;
  const Visit visit(*this);
  auto entry = inboxes_.extract(inbox);
  if (!entry || stopped()) return;
  for (Fifo<Arrival>& left = entry.mapped().arrivals; !left.empty();) Discard(left.Pop().envelope);
  Notify(TopicOf(inbox));
}

// References.

void Agent::CreateReference(const Reference& reference, bool ready) {
  if (inherited()) return;
  const Visit visit(*this);
  if (!stopped()) references_->Create(reference, ready);
}

void Agent::Drop(const Reference& reference) {
  if (inherited()) return;
  const Visit visit(*this);
  if (!stopped()) references_->Drop(reference);
}

}  // namespace plait::calls
