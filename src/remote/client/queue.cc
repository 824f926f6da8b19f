#include "remote/client/queue.h"

#include <fmt/format.h>

#include "base/log.h"

#include "remote/protocol/address.h"
#include "transport/socket_address.h"

namespace plait::eager {
namespace {

constexpr std::size_t kMostItemsInRequest = 1024;
constexpr std::size_t kMostBytesInRequest = 1 << 20;
constexpr int kTicksPerTimeout = 8;

}  // namespace

Queue::Queue(const Terms& terms, int number, std::string task)
    : terms_(terms), number_(number), task_(std::move(task)), ticker_(terms.scheduler) {}

std::string Queue::Describe() const {
  if (generation_ == 0) return fmt::format("{} at {}", task_, address_);
  return fmt::format("{} (host {}, pid {})", task_, welcome_.host, welcome_.pid);
}

bool Queue::worth_a_look() const {
  constexpr Duration kBetweenLooks = std::chrono::milliseconds(20);
  return !stream_ && terms_.scheduler.Now() > last_failed_look_ + kBetweenLooks;
}

void Queue::Move(const std::string& address) {
  if (up_ || address == address_) return;
  Close({Code::kUnavailable, "the worker has moved"});
  address_ = address;
}

void Queue::Connect(std::function<void(const Status&)> done) {
  if (up_) return done ? done({}) : void();
  if (done) connecting_.push_back(std::move(done));
  if (stream_) return;
  stream_ = terms_.dialer.Dial(address_, *this);
  unanswered_.emplace_back();
  stream_->Write({terms_.opening});
  silence_ = {};
  pinging_ = false;
  Tick();
}

// Counting ticks, not time, spares the worker when it is this process that was suspended.
void Queue::Tick() {
  if (silence_ > terms_.peer_timeout) {
    return Lose({Code::kPeerFailed,
                 fmt::format("it has not answered for {:g} s", Seconds(terms_.peer_timeout))},
                true);
  }
  Duration period = terms_.peer_timeout / kTicksPerTimeout;
  if (terms_.opening.lease > Duration::zero()) period = std::min(period, terms_.opening.lease / 2);
  silence_ += period;
  if (up_ && !std::exchange(pinging_, true)) stream_->Ping(terms_.opening.context);
  ticker_.Start(period, [this] { Tick(); });
}

void Queue::OnPong(const Status& status) {
  pinging_ = false;
  if (status.ok()) silence_ = {};
  if (status.code() == Code::kFailedPrecondition) Lose(status);
}

void Queue::OnBroken(const Status& cause) { Lose(cause); }

void Queue::Close(const Status& why) {
  stream_.reset();
  ticker_.Stop();
  up_ = false;
  unsent_ = {};
  unanswered_.clear();
  pending_.clear();
  for (const auto& done : std::exchange(connecting_, {})) done(why);
}

void Queue::Lose(const Status& cause, bool silent) {
  const bool was_up = up_;
  const Status named =
      cause.WithContext(Describe() + (was_up ? " was lost" : " cannot be reached")).WithTask(task_);
  if (was_up) {
    loss_ = Status(Code::kPeerFailed, std::string(named.message())).WithTask(task_);
  } else {
    last_failed_look_ = terms_.scheduler.Now();
  }
  Close(named);
  if (was_up) terms_.events.OnLost(*this);
  // Nobody should wait for a silent worker again, so a stream does that for them.
  if (silent && generation_ > 0) Connect(nullptr);
}

std::uint64_t Queue::Push(Item item, OpPtr op, std::size_t bytes) {
  unsent_.Push({std::move(item), std::move(op), bytes});
  return written_ + unsent_.size() - 1;
}

Item* Queue::Unsent(std::uint64_t position) {
  const bool waits = position >= written_ && position - written_ < unsent_.size();
  return waits ? &unsent_[position - written_].item : nullptr;
}

void Queue::GiveUp(std::uint64_t position, std::uint64_t id) {
  // Other workers may have sent values for it, which this one drops when it hears of the id.
  Item cancel = {.body = Cancel{id}};
  if (Unsent(position) == nullptr) {
    Push(std::move(cancel));
  } else {
    unsent_[position - written_] = {std::move(cancel), nullptr, 0};
  }
}

// One request is served while the next is on its way. Behind a batch, though, another is worth its
// cost only once it has grown: the worker is busy, and answers as soon as it is not.
bool Queue::MayWrite() const {
  constexpr std::size_t kFew = 4;
  constexpr std::size_t kMany = 256;
  if (!stream_->writable() || unanswered_.size() > 1) return false;
  return unanswered_.empty() || unanswered_.front().size() <= kFew || unsent_.size() >= kMany;
}

void Queue::Flush() {
  if (!up_ || unsent_.empty()) return;
  if (MayWrite()) {
    Request request;
    std::vector<OpPtr>& ops = unanswered_.emplace_back();
    request.items.reserve(std::min(unsent_.size(), kMostItemsInRequest));
    ops.reserve(request.items.capacity());
    for (std::size_t bytes = 0;
         !unsent_.empty() && ops.size() < kMostItemsInRequest && bytes < kMostBytesInRequest;) {
      Queued next = unsent_.Pop();
      bytes += next.bytes;
      request.items.push_back(std::move(next.item));
      ops.push_back(std::move(next.op));
    }
    written_ += ops.size();
    // If a value is asked for next, it is mostly that of the latest op.
    if (const OpPtr& last = ops.back(); last && request.items.back().outputs > 0) {
      request.items.back().peek = true;
      std::ranges::find(last->parts, number_, &Op::Part::worker)->peeks = true;
    }
    if (LogEnabled(LogLevel::kDebug)) LogRequest(request);
    stream_->Write(std::move(request));
  }
  if (!unsent_.empty()) terms_.dialer.Hurry();
}

void Queue::LogRequest(const Request& request) const {
  std::vector<std::string> items;
  for (const Item& item : request.items) {
    std::string& text = items.emplace_back(NameOf(item));
    if (const auto* release = std::get_if<Release>(&item.body)) {
      text += fmt::format(" #{}:{}", release->handle.item, release->handle.output);
    } else if (const auto* cancel = std::get_if<Cancel>(&item.body)) {
      text += fmt::format(" #{}", cancel->item);
    } else {
      text += fmt::format(" #{}", item.id);
    }
  }
  Log(LogLevel::kDebug, "request to {}: {}", task_, fmt::join(items, ", "));
}

void Queue::OnReply(Reply reply) {
  silence_ = {};
  if (reply.window > 0) window_ = std::min(reply.window, kWindowBytes);
  const Status status = up_ ? Match(reply) : Greet(reply);
  if (!status.ok()) return Lose(status);
  Flush();
}

Status Queue::Greet(Reply& reply) {
  if (!reply.answers || !reply.welcome || reply.welcome->devices < 1 ||
      reply.welcome->devices > kMostDevices || reply.welcome->gpus < 0 ||
      reply.welcome->gpus > kMostDevices) {
    return Violation("its first reply is no welcome");
  }
  if (reply.welcome->task != task_) {
    return {Code::kMismatch, fmt::format("the worker there is {}", reply.welcome->task)};
  }
  if (generation_ > 0 && reply.welcome->endpoint.incarnation != incarnation()) {
    loss_ =
        Status(Code::kPeerFailed, fmt::format("{} has restarted as pid {}, and lost what it held",
                                              Describe(), reply.welcome->pid))
            .WithTask(task_);
  }
  welcome_ = *std::move(reply.welcome);
  if (const Result<Address> given = Address::Parse(address_); given.ok())
    welcome_.endpoint.given_address = TcpAddress(given->host, given->port);
  PLAIT_RETURN_IF_ERROR(terms_.events.OnWelcome(*this));
  unanswered_.clear();
  ++generation_;
  up_ = true;
  for (const auto& done : std::exchange(connecting_, {})) done({});
  return {};
}

Status Queue::Match(Reply& reply) {
  for (const BrokenLink& link : reply.broken_links) terms_.events.OnBrokenLink(*this, link);
  for (Entry& entry : reply.finished) {
    const auto op = pending_.extract(entry.id);
    if (!op) return Violation("it ended an item that was not pending");
    PLAIT_RETURN_IF_ERROR(terms_.events.OnEntry(*this, op.mapped(), entry));
  }
  if (!reply.answers) return {};
  if (unanswered_.empty() || unanswered_.front().size() != reply.entries.size()) {
    return Violation("a reply does not have one entry for each item");
  }
  const std::vector<OpPtr> ops = std::move(unanswered_.front());
  unanswered_.pop_front();
  for (std::size_t i = 0; i < ops.size(); ++i) {
    Entry& entry = reply.entries[i];
    if (!ops[i]) {
      PLAIT_RETURN_IF_ERROR(entry.error);
    } else if (entry.id != ops[i]->id) {
      return Violation("an entry is for another item");
    } else if (entry.pending) {
      pending_.emplace(entry.id, ops[i]);
    } else {
      PLAIT_RETURN_IF_ERROR(terms_.events.OnEntry(*this, ops[i], entry));
    }
  }
  return {};
}

}  // namespace plait::eager
