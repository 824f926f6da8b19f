#include "collective/executor.h"

#include "base/wire.h"
#include "collective/validation.h"

namespace plait {
namespace {

using Phase = Operation::Phase;

// How often running calls are judged anew while a peer is in trouble.
constexpr Duration kReviewPeriod = std::chrono::milliseconds(20);
// Messages of a key that failed this many failures ago have long been dropped.
constexpr std::size_t kMostFailedKeys = 16384;
constexpr std::size_t kMostSpareOperations = 32;

[[gnu::cold]] Status InCall(const Status& cause, std::string_view title, const GroupState& group) {
  return cause.WithContext(fmt::format("{} on group \"{}\" failed", title, group.name));
}

[[gnu::cold]] Status Closed() { return {Code::kFailedPrecondition, "the group is closed"}; }

bool BelongsToTransfer(const Header& header) {
  return header.type != kSignatureMessage && (header.type != kPieceMessage || header.words[2] != 0);
}

Duration TimeoutOf(const Operation& operation) {
  return operation.call().options->timeout.value_or(operation.group().timeout);
}

void DropEarlyMessages(Stream& stream) {
  while (!stream.early.empty()) Release(stream.early.Pop().second);
}

// Why the stream's next call cannot be made, if it cannot.
const Status* Obstacle(const GroupState& group, const Stream* stream) {
  if (stream != nullptr && stream->submitted >= stream->fails_from) return &stream->failure;
  return stream != &group.ordered && !group.ordered.failure.ok() ? &group.ordered.failure : nullptr;
}

Stream* FindStream(GroupState& group, std::string_view key) {
  if (key.empty()) return &group.ordered;
  const auto found = group.keyed.find(key);
  return found == group.keyed.end() ? nullptr : &found->second;
}

}  // namespace

Executor::Executor(Mesh& mesh, const Clock& clock, std::shared_ptr<const Roster> roster, int rank,
                   Duration peer_timeout)
    : mesh_(mesh),
      clock_(clock),
      roster_(std::move(roster)),
      rank_(rank),
      peers_(mesh, clock, roster_->size()),
      blame_(*roster_, peers_, peer_timeout) {}

Executor::~Executor() { Disconnect(); }

GroupState& Executor::AddGroup(std::uint64_t id, const std::string& name,
                               const std::vector<int>& members, Duration timeout) {
  return groups_.try_emplace(id, peers_, *roster_, rank_, id, name, members, timeout).first->second;
}

GroupState* Executor::GroupOf(std::uint64_t id) {
  if (last_group_ != nullptr && last_group_->id == id) return last_group_;
  const auto found = groups_.find(id);
  return found == groups_.end() ? nullptr : last_group_ = &found->second;
}

Stream& Executor::StreamOf(GroupState& group, std::string_view key) {
  if (Stream* stream = FindStream(group, key)) return *stream;
  Stream& stream = group.keyed[std::string(key)];
  stream.key = key;
  return stream;
}

template <typename Visit>
void Executor::ForEachCall(Visit visit) {
  // A visit may abort calls and forget keys, but no call leaves its stream before the next Poll.
  std::vector<Operation*> calls;
  const auto collect = [&](const Stream& stream) {
    for (std::size_t i = 0; i < stream.calls.size(); ++i) calls.push_back(stream.calls[i]);
  };
  for (const auto& [id, group] : groups_) {
    collect(group.ordered);
    for (const auto& [key, stream] : group.keyed) collect(stream);
    for (const auto& [number, stream] : group.transfers) collect(stream);
  }
  for (Operation* operation : calls) {
    if (!operation->aborted()) visit(*operation);
  }
}

Result<Operation*> Executor::Submit(GroupState& group, const Call& call,
                                    std::unique_ptr<Operation::Detached> detached) {
  const Status invalid = Validate(call, group.rank, group.size());
  if (IsTransfer(call.kind)) {
    // Only one other rank is concerned, and an invalid transfer may not even say which.
    const Status& obstacle = shut_down_ ? Closed() : invalid.ok() ? group.ordered.failure : invalid;
    if (!obstacle.ok()) return InCall(obstacle, TitleOf(call), group);
    Stream& stream = group.transfers[++group.transfers_made];
    stream.submitted = group.transfers_made;
    return Enqueue(group, stream, call, std::move(detached));
  }
  const std::string& key = call.options->key;
  Stream* stream = FindStream(group, key);
  if (!invalid.ok() || shut_down_ || key.size() > kLongestKey ||
      Obstacle(group, stream) != nullptr) {
    return Refuse(group, Name(call.kind), invalid, key);
  }
  return Enqueue(group, stream != nullptr ? *stream : StreamOf(group, key), call,
                 std::move(detached));
}

Status Executor::Refuse(GroupState& group, std::string_view kind, const Status& cause,
                        std::string_view key) {
  if (key.size() > kLongestKey) {
    return InCall({Code::kInvalidArgument, fmt::format("the key has {} bytes, and the limit is {}",
                                                       key.size(), kLongestKey)},
                  kind, group);
  }
  Stream* stream = FindStream(group, key);
  const std::string title = TitleOf(kind, key, group.ordered.submitted);
  if (shut_down_) return InCall(Closed(), title, group);
  if (const Status* obstacle = Obstacle(group, stream)) {
    if (stream != nullptr) ++stream->submitted;
    return InCall(cause.ok() ? *obstacle : cause, title, group);
  }
  auto detached = std::make_unique<Operation::Detached>();
  detached->refusal = cause.WithContext(kind);
  const CallOptions options = {.key = std::string(key)};
  Enqueue(group, StreamOf(group, key), {.options = &options}, std::move(detached));
  return InCall(cause, title, group);
}

Operation* Executor::Enqueue(GroupState& group, Stream& stream, const Call& call,
                             std::unique_ptr<Operation::Detached> detached) {
  if (spare_.empty()) spare_.push_back(std::make_unique<Operation>(peers_, ready_));
  Operation* operation = spare_.back().release();
  spare_.pop_back();
  operation->Prepare(group, stream, call, std::move(detached));
  ++in_flight_;
  if (operation->detached() != nullptr) {
    ++detached_in_flight_;
    StartClock(*operation, clock_.Now());
  }
  stream.calls.Push(operation);
  if (stream.calls.size() == 1) Start(*operation);
  return operation;
}

void Executor::Start(Operation& operation) {
  if (!peers_.troubles().empty()) Fail(operation, blame_.AtStart(operation));
  if (operation.phase() == Phase::kQueued) operation.Start();
}

void Executor::StartClock(Operation& operation, TimePoint now) {
  operation.deadline = Later(now, TimeoutOf(operation));
  next_deadline_ = std::min(next_deadline_, operation.deadline);
}

std::uint64_t Executor::Ticket(Operation& operation) {
  if (operation.ticket == 0) tickets_[operation.ticket = ++last_ticket_] = &operation;
  return operation.ticket;
}

Operation* Executor::Find(std::uint64_t ticket) const {
  const auto found = tickets_.find(ticket);
  return found == tickets_.end() ? nullptr : found->second;
}

void Executor::Handle(MeshEvent event) {
  if (const auto* notice = std::get_if<Notice>(&event)) return OnNotice(*notice);
  if (auto* departure = std::get_if<Departure>(&event)) {
    peers_.OnDeparture(std::move(*departure));
    next_review_ = TimePoint::min();
  } else {
    peers_.OnLink(std::get<LinkEvent>(std::move(event)));
  }
  ForEachCall([](Operation& operation) { operation.Wake(); });
}

bool Executor::Poll() {
  bool moved = false;
  // What is ready goes first, so that a new call's signature is on its way before any wait.
  const auto run_ready = [&] {
    for (std::size_t left = ready_.size(); left > 0 && !ready_.empty(); --left) {
      Run(*ready_.Pop());
      moved = true;
    }
  };
  run_ready();
  moved |= PollLinks();
  run_ready();
  FlushLinks();
  return moved;
}

bool Executor::PollLinks() {
  bool moved = false;
  const std::vector<int>& open = peers_.open();
  for (std::size_t i = open.size(); i-- > 0;) {
    polled_peer_ = open[i];
    Link& link = *peers_.link(polled_peer_);
    if (!link.Poll(*this)) continue;
    moved = true;
    if (link.closed().ok()) continue;
    peers_.OnLinkClosed(polled_peer_);
    ForEachCall([](Operation& operation) { operation.Wake(); });
  }
  return moved;
}

void Executor::FlushLinks() {
  for (const int peer : peers_.open()) peers_.link(peer)->Flush();
}

void Executor::OnMessage(Message* message) {
  peers_.cpus()[polled_peer_] = message->header.cpu;
  GroupState* group = GroupOf(message->header.group);
  const int rank = group == nullptr ? -1 : group->rank_of[polled_peer_];
  const bool ordered = message->key.empty() && !BelongsToTransfer(message->header);
  if (rank < 0 || shut_down_ || (!ordered && !group->ordered.failure.ok())) return Release(message);
  if (BelongsToTransfer(message->header)) return group->mailbox.OnMessage(rank, message);
  Stream& stream = StreamOf(*group, message->key);
  if (stream.over()) return Release(message);
  if (stream.calls.empty() || !stream.calls.front()->Accept(rank, message)) {
    stream.early.Push({rank, message});
  }
}

Receiver::Place Executor::PlaceFor(const Header& header, std::string_view key) {
  GroupState* group = GroupOf(header.group);
  if (group == nullptr || header.type != kPieceMessage) return {};
  const int rank = group->rank_of[polled_peer_];
  Operation* operation = nullptr;
  if (BelongsToTransfer(header)) {
    operation = group->mailbox.ReceiverOf(rank, header);
  } else if (Stream* stream = FindStream(*group, key);
             stream != nullptr && !stream->calls.empty()) {
    operation = stream->calls.front();
  }
  std::byte* data = operation == nullptr ? nullptr : operation->PlaceFor(rank, header);
  return {data, data == nullptr ? nullptr : operation};
}

void Executor::Run(Operation& operation) {
  if (const Status failure = operation.Advance(); !failure.ok()) {
    const int rank = operation.group().rank;
    const Status own(failure.code(), fmt::format("on rank {}, {}", rank, failure.message()),
                     {rank});
    Fail(operation, failure.ranks().empty() ? own : failure);
  } else if (operation.phase() == Phase::kDone) {
    Finish(operation);
  } else if (!peers_.troubles().empty() && operation.running()) {
    Fail(operation, blame_.WhileRunning(operation, clock_.Now()));
  }
}

void Executor::Finish(Operation& operation) {
  GroupState& group = operation.group();
  Stream& stream = operation.stream();
  const bool first = stream.calls.front() == &operation;
  if (first) {
    stream.calls.Pop();
  } else {
    stream.calls.RemoveIf([&](const Operation* other) { return other == &operation; });
  }
  --in_flight_;
  ++finished_count_;
  if (operation.detached() != nullptr) finished_.Push(&operation);
  if (!operation.aborted()) ++stream.ended;
  if (!operation.cause().ok()) {
    operation.outcome = InCall(operation.cause(), operation.Title(), group);
    // Every rank reaches the verdict on a mismatch by itself.
    if (!operation.aborted()) Doom(group, stream, stream.ended, operation.cause());
  }

  if (stream.over()) DropEarlyMessages(stream);
  if (IsTransfer(operation.call().kind)) {
    group.transfers.erase(operation.number());
  } else if (!stream.calls.empty()) {
    if (first) Start(*stream.calls.front());
  } else if (!stream.key.empty() && stream.early.empty() && stream.failure.ok()) {
    group.keyed.erase(group.keyed.find(stream.key));
  }
}

void Executor::Recycle(Operation* operation) {
  std::unique_ptr<Operation> owned(operation);
  if (operation->ticket != 0) tickets_.erase(std::exchange(operation->ticket, 0));
  if (spare_.size() < kMostSpareOperations) spare_.push_back(std::move(owned));
}

TimePoint Executor::next_timer() const {
  if (in_flight_ == 0) return kNever;
  return peers_.troubles().empty() ? next_deadline_ : std::min(next_deadline_, next_review_);
}

void Executor::RunTimers(TimePoint now) {
  if (now < next_timer()) return;
  next_review_ = now + kReviewPeriod;
  for (const PeerTable::Trouble& trouble : peers_.troubles()) {
    Link* link = peers_.link(trouble.rank);
    if (link != nullptr && trouble.link_failure.ok()) link->CheckPeer();
  }
  next_deadline_ = kNever;
  ForEachCall([&](Operation& operation) {
    if (operation.running()) Fail(operation, blame_.WhileRunning(operation, now));
    if (operation.deadline > now) {
      next_deadline_ = std::min(next_deadline_, operation.deadline);
    } else {
      Fail(operation, blame_.ForDeadline(operation, TimeoutOf(operation)));
    }
  });
}

void Executor::Cancel(Operation& operation, std::string_view verb) {
  if (operation.phase() >= Phase::kDraining) return;
  const int rank = operation.group().rank;
  Fail(operation,
       {Code::kCancelled, fmt::format("rank {} {} {}", rank, verb, operation.Title()), {rank}});
}

void Executor::Abort(GroupState& group, std::string_view reason) {
  if (shut_down_) return;
  Fail(
      group, group.ordered, group.ordered.ended,
      {Code::kCancelled,
       fmt::format("rank {} aborted the group{}{}", group.rank, reason.empty() ? "" : ": ", reason),
       {group.rank}});
}

std::string Executor::Shutdown(std::string_view reason) {
  ForEachCall([&](Operation& operation) {
    const int rank = operation.group().rank;
    if (operation.call().kind == Collective::kRefused) {
      return Fail(operation, {Code::kMismatch,
                              fmt::format("rank {} made an invalid call: {}", rank,
                                          operation.detached()->refusal.message()),
                              {rank}});
    }
    if (IsTransfer(operation.call().kind)) {
      return operation.Abort({Code::kCancelled, "the group was closed", {rank}});
    }
    const std::string text =
        fmt::format("{} left the group during {}{}{}", roster_->Describe(rank_, rank),
                    operation.Title(), reason.empty() ? "" : ": ", reason);
    Doom(operation.group(), operation.stream(), operation.number(),
         {Code::kCancelled, text, {rank}});
    Announce(operation.group(), operation.stream(), operation.number(),
             {Code::kPeerFailed, text, {rank}});
  });
  shut_down_ = true;
  Farewell farewell = {std::string(reason), {}};
  for (const auto& [id, group] : groups_) farewell.ended[id] = group.ordered.ended;
  return farewell.Encode();
}

bool Executor::DeclineOffers() {
  bool sending = false;
  for (auto& [id, group] : groups_) {
    group.mailbox.Decline();
    sending |= group.mailbox.has_sends();
  }
  FlushLinks();
  return sending;
}

void Executor::Disconnect() {
  for (auto& [id, group] : groups_) {
    group.mailbox.Drop();
    DropEarlyMessages(group.ordered);
    for (auto& [key, stream] : group.keyed) DropEarlyMessages(stream);
  }
  peers_.Clear();
}

void Executor::Fail(Operation& operation, const Status& cause) {
  if (cause.ok()) return;
  GroupState& group = operation.group();
  if (!IsTransfer(operation.call().kind))
    return Fail(group, operation.stream(), operation.number(), cause);
  // The ranks that remain may still talk to each other, and what nobody has heard of can simply be
  // taken back. Anything else leaves the other end waiting, and so ends the group.
  const bool contained = cause.code() == Code::kPeerFailed ||
                         (cause.code() == Code::kCancelled && !operation.transfer().engaged());
  if (!contained) Fail(group, group.ordered, group.ordered.ended, cause);
  operation.Abort(cause);
}

void Executor::Fail(GroupState& group, Stream& stream, std::uint64_t from, const Status& cause) {
  if (Doom(group, stream, from, cause)) Announce(group, stream, from, cause);
}

void Executor::Announce(const GroupState& group, const Stream& stream, std::uint64_t from,
                        const Status& cause) {
  mesh_.Announce(
      WireWriter().Put(group.id).PutString(stream.key).Put(from).PutStatus(cause).bytes());
}

void Executor::OnNotice(const Notice& notice) {
  WireReader reader(notice.body);
  GroupState* group = GroupOf(reader.Get<std::uint64_t>());
  const std::string_view key = reader.GetString();
  const auto from = reader.Get<std::uint64_t>();
  const Status cause = reader.GetStatus();
  if (reader.Finished() && group != nullptr && group->rank_of[notice.origin] >= 0 && !cause.ok()) {
    Doom(*group, StreamOf(*group, key), from, cause);
  }
}

// Returns whether this is news. Calls before `from` go on, since the rank that failed has done its
// part in them. The calls of a key have no common numbers, so they all fail.
bool Executor::Doom(GroupState& group, Stream& stream, std::uint64_t from, const Status& cause) {
  const bool keyed = !stream.key.empty();
  if (keyed) from = 0;
  if (from >= stream.fails_from) return false;
  stream.fails_from = from;
  stream.failure = cause;
  const auto abort = [&](Stream& victim, std::uint64_t first) {
    for (std::size_t i = 0; i < victim.calls.size(); ++i) {
      if (victim.calls[i]->number() >= first) victim.calls[i]->Abort(cause);
    }
    if (first <= victim.ended) DropEarlyMessages(victim);
  };
  abort(stream, from);
  if (!keyed) {
    for (auto& [key, other] : group.keyed) abort(other, 0);
    for (auto& [number, other] : group.transfers) abort(other, 0);
    group.mailbox.Drop();
    std::erase_if(group.keyed, [](const auto& entry) { return entry.second.calls.empty(); });
    return true;
  }
  group.failed_keys.Push(stream.key);
  if (group.failed_keys.size() > kMostFailedKeys) {
    const auto oldest = group.keyed.find(group.failed_keys.Pop());
    if (oldest != group.keyed.end() && oldest->second.calls.empty()) group.keyed.erase(oldest);
  }
  return true;
}

std::size_t Executor::leftovers() const {
  std::size_t count = tickets_.size() + ready_.size() + finished_.size();
  for (const auto& [id, group] : groups_) {
    count += group.ordered.early.size() + group.transfers.size() + group.mailbox.unmatched();
    for (const auto& [key, stream] : group.keyed) {
      count += stream.early.size() + (stream.failure.ok() ? 1 : 0);
    }
  }
  return count;
}

}  // namespace plait
