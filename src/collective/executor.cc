#include "collective/executor.h"

#include "base/hash.h"
#include "collective/call_trace.h"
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

Executor::Executor(Node& node, const Clock& clock, std::shared_ptr<const Roster> roster, int rank,
                   const Settings& settings, Tracer* tracer)
    : node_(node),
      clock_(clock),
      roster_(std::move(roster)),
      rank_(rank),
      stall_warning_(settings.stall_warning),
      tracer_(tracer),
      node_id_(Hash().AddAll(roster_->members[0].unix_address).value()),
      peers_(node, clock, roster_->size()),
      blame_(peers_, settings.peer_timeout) {}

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
  if (spare_.empty()) spare_.push_back(std::make_unique<Operation>(peers_, ready_, bell_, tracer_));
  Operation* operation = spare_.back().release();
  spare_.pop_back();
  operation->Prepare(group, stream, call, std::move(detached));
  if (operation->device() != nullptr) on_devices_.insert(operation);
  ++in_flight_;
  if (operation->detached() != nullptr) ++detached_in_flight_;
  stream.calls.Push(operation);
  JoinQueue(*operation);
  if (stream.calls.size() == 1) Start(*operation);
  return operation;
}

void Executor::Start(Operation& operation) {
  if (tracer_ != nullptr) operation.span = BeginSpan(*tracer_, node_id_, operation);
  if (!peers_.troubles().empty()) Fail(operation, blame_.AtStart(operation));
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

void Executor::Handle(NodeEvent event) {
  if (const auto* notice = std::get_if<Notice>(&event)) return OnNotice(*notice);
  if (const auto* answers = std::get_if<ActivityEvent>(&event)) return OnActivities(*answers);
  if (auto* departure = std::get_if<Departure>(&event)) {
    peers_.OnDeparture(std::move(*departure));
    next_review_ = TimePoint::min();
  } else {
    peers_.OnLink(std::get<LinkEvent>(std::move(event)));
  }
  ForEachCall([](Operation& operation) { operation.Wake(); });
}

void Executor::OnBell() {
  for (Operation* operation : on_devices_) {
    if (operation->phase() != Phase::kQueued) operation->Wake();
  }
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
  first ? void(stream.calls.Pop()) : stream.calls.Erase(stream.PlaceOf(operation.number()));
  LeaveQueue(operation);
  on_devices_.erase(&operation);
  if (operation.span != 0) EndSpan(*tracer_, node_id_, operation);
  --in_flight_;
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
  for (const auto& [id, group] : groups_) {
    count += group.ordered.early.size() + group.transfers.size() + group.mailbox.unmatched();
    for (const auto& [key, stream] : group.keyed) {
      count += stream.early.size() + (stream.failure.ok() ? 1 : 0);
    }
  }
  return count;
}

}  // namespace plait
