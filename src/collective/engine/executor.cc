#include "collective/engine/executor.h"

#include "base/hash.h"
#include "collective/diagnostics/call_trace.h"
#include "collective/validation.h"

namespace plait {
namespace {

using Phase = Operation::Phase;

constexpr std::size_t kMostSpareOperations = 32;

[[gnu::cold]] Status InCall(const Status& cause, std::string_view title, const GroupState& group) {
  std::string text =
      fmt::format("{} on group \"{}\" failed: {}", title, group.name, cause.message());
  // The text about a rank that has failed has its global rank already.
  constexpr std::size_t kMostExplained = 8;
  const std::span<const int> ranks = cause.ranks();
  for (const int rank : ranks.first(std::min(ranks.size(), kMostExplained))) {
    if (cause.code() == Code::kPeerFailed || rank < 0 || rank >= group.size()) break;
    if (group.GlobalRankOf(rank) == rank) continue;
    text +=
        fmt::format("\nRank {} of this group is global rank {}.", rank, group.GlobalRankOf(rank));
  }
  return {cause.code(), std::move(text), {ranks.begin(), ranks.end()}, cause.derived()};
}

[[gnu::cold]] Status Closed() { return {Code::kFailedPrecondition, "the group is closed"}; }

bool BelongsToTransfer(const Header& header) {
  return header.type != kSignatureMessage && (header.type != kPieceMessage || header.words[2] != 0);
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

Executor::Executor(ControlPlane& control, const Clock& clock, std::shared_ptr<const Roster> roster,
                   int rank, const Settings& settings, Tracer* tracer)
    : control_(control),
      clock_(clock),
      roster_(std::move(roster)),
      rank_(rank),
      stall_warning_(settings.stall_warning),
      tracer_(tracer),
      job_id_(Hash().AddAll(roster_->members[0].unix_address).value()),
      peers_(control, roster_->size()),
      blame_(settings.peer_timeout) {}

Executor::~Executor() { Disconnect(); }

Stream& Executor::StreamOf(GroupState& group, std::string_view key) {
  if (Stream* stream = FindStream(group, key)) return *stream;
  Stream& stream = group.keyed[std::string(key)];
  stream.key = key;
  return stream;
}

Result<Operation*> Executor::Submit(GroupState& group, const Call& call,
                                    std::unique_ptr<Operation::Detached> detached) {
  const Status invalid = Validate(call, group.rank, group.size());
  if (IsTransfer(call.kind)) {
    // Only one other rank is concerned, and an invalid transfer may not even say which.
    const Status& obstacle = group.closed   ? Closed()
                             : invalid.ok() ? group.ordered.failure
                                            : invalid;
    if (!obstacle.ok()) return InCall(obstacle, TitleOf(call), group);
    Stream& stream = group.transfers[++group.transfers_made];
    stream.submitted = group.transfers_made;
    return Enqueue(group, stream, call, std::move(detached));
  }
  const std::string& key = call.options->key;
  Stream* stream = FindStream(group, key);
  if (!invalid.ok() || group.closed || key.size() > kLongestKey ||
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
  if (group.closed) return InCall(Closed(), title, group);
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
  if (spare_.empty()) spare_.push_back(std::make_unique<Operation>(peers_, ready_, bell_, tracer_));
  Operation* operation = spare_.back().release();
  spare_.pop_back();
  operation->Prepare(group, stream, call, std::move(detached));
  if (operation->device() != nullptr) on_devices_.insert(operation);
  ++in_flight_;
  ++group.in_flight;
  latest_group_ = &group;
  if (&stream == &group.ordered) group.last_used = ++uses_;
  if (operation->detached() != nullptr) ++detached_in_flight_;
  stream.calls.Push(operation);
  JoinQueue(*operation);
  if (stream.calls.size() == 1) Start(*operation);
  return operation;
}

void Executor::Start(Operation& operation) {
  if (tracer_ != nullptr) operation.span = BeginSpan(*tracer_, job_id_, operation);
  if (!operation.group().troubles.empty()) Fail(operation, Blame::AtStart(operation));
  if (operation.phase() == Phase::kQueued) operation.Start();
}

std::uint64_t Executor::Ticket(Operation& operation) {
  if (operation.ticket == 0) tickets_[operation.ticket = ++last_ticket_] = &operation;
  return operation.ticket;
}

Operation* Executor::Find(std::uint64_t ticket) const {
  const auto found = tickets_.find(ticket);
  return found == tickets_.end() ? nullptr : found->second;
}

void Executor::OnBell() {
  for (Operation* operation : on_devices_) {
    if (operation->phase() != Phase::kQueued) operation->Wake();
  }
}

bool Executor::Poll(bool glance) noexcept {
  bool moved = false;
  // What is ready goes first, so that a new call's signature is on its way before any wait.
  const auto run_ready = [&] {
    for (std::size_t left = ready_.size(); left > 0 && !ready_.empty(); --left) {
      Run(*ready_.Pop());
      moved = true;
    }
  };
  run_ready();
  const bool one_group = latest_group_ != nullptr && latest_group_->in_flight == in_flight_;
  moved |= PollLinks(glance && one_group ? latest_group_ : nullptr);
  run_ready();
  FlushLinks();
  return moved;
}

bool Executor::PollLinks(const GroupState* only) {
  bool moved = false;
  const std::vector<int>& open = peers_.open();
  for (std::size_t i = open.size(); i-- > 0;) {
    polled_peer_ = open[i];
    if (only != nullptr && only->rank_of[polled_peer_] < 0) continue;
    Link& link = *peers_.link(polled_peer_);
    moved |= link.Poll(*this);
    if (link.closed().ok()) continue;
    moved = true;
    OnLinkDown(polled_peer_, link.closed());
  }
  return moved;
}

void Executor::FlushLinks() {
  for (const int peer : peers_.open()) peers_.link(peer)->Flush();
}

void Executor::OnMessage(Message* message) {
  peers_.cpus()[polled_peer_] = message->header.cpu;
  GroupState* group = groups_.Find(message->header.group);
  const int rank = group == nullptr ? -1 : group->rank_of[polled_peer_];
  if (message->header.type == kCloseMessage) {
    peers_.CountCloses(polled_peer_, -1);
    if (rank >= 0) OnCutOff(group, polled_peer_, {Code::kUnavailable, "it has closed the group"});
    return Release(message);
  }
  if (group == nullptr && (message->header.flags & kGreeting) != 0)
    return groups_.Keep(polled_peer_, message);
  const bool ordered = message->key.empty() && !BelongsToTransfer(message->header);
  if (rank < 0 || group->closed || (!ordered && !group->ordered.failure.ok()))
    return Release(message);
  if (BelongsToTransfer(message->header)) return group->mailbox.OnMessage(rank, message);
  Stream& stream = StreamOf(*group, message->key);
  if (stream.over()) return Release(message);
  if (stream.calls.empty() || !stream.calls.front()->Accept(rank, message)) {
    stream.early.Push({rank, message});
  }
}

Receiver::Place Executor::PlaceFor(const Header& header, std::string_view key) {
  GroupState* group = groups_.Find(header.group);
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
  } else if (operation.blocked() || (!operation.group().troubles.empty() && operation.running())) {
    PlanReview(operation);
  }
}

void Executor::Finish(Operation& operation) {
  GroupState& group = operation.group();
  Stream& stream = operation.stream();
  const bool first = stream.calls.front() == &operation;
  first ? void(stream.calls.Pop()) : stream.calls.Erase(stream.PlaceOf(operation.number()));
  LeaveQueue(operation);
  on_devices_.erase(&operation);
  if (operation.span != 0) EndSpan(*tracer_, job_id_, operation);
  --in_flight_;
  if (--group.in_flight == 0 && latest_group_ == &group) latest_group_ = nullptr;
  ++finished_count_;
  if (operation.detached() != nullptr) finished_.Push(&operation);
  if (!operation.aborted()) {
    ++stream.ended;
    stream.last_ended = operation.call().kind;
  }
  if (!operation.cause().ok()) {
    operation.outcome = InCall(operation.cause(), operation.Title(), group);
    // Every rank reaches the verdict on a mismatch by itself.
    if (!operation.aborted()) FailHere(group, stream, stream.ended, operation.cause());
  }

  if (stream.over()) stream.DropEarlyMessages();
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

std::size_t Executor::leftovers() const {
  std::size_t count = tickets_.size() + ready_.size() + finished_.size();
  for (const auto& [id, group] : groups_.all()) {
    count += group->ordered.early.size() + group->transfers.size() + group->mailbox.unmatched();
    for (const auto& [key, stream] : group->keyed) {
      count += stream.early.size() + (stream.failure.ok() ? 1 : 0);
    }
  }
  return count;
}

}  // namespace plait
