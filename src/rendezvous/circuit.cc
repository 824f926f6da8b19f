#include "rendezvous/circuit.h"

#include <algorithm>

#include "base/wire.h"

namespace plait::rendezvous {
namespace {

// For Header::group, and so never 0.
std::uint64_t Route(int from, int to) {
  return std::uint64_t{1} << 32 | static_cast<std::uint64_t>(from) << 16 |
         static_cast<unsigned>(to);
}

}  // namespace

std::string CircuitName::Encode() const {
  WireWriter writer;
  writer.Put(step.context).Put(step.step).Put(key.frame).Put(key.iteration).Put(key.edge);
  return writer.bytes();
}

std::optional<CircuitName> CircuitName::Decode(std::string_view bytes) {
  WireReader reader(bytes);
  const CircuitName name = {
      {reader.Get<std::uint64_t>(), reader.Get<std::uint64_t>()},
      {0, reader.Get<std::uint64_t>(), reader.Get<std::uint64_t>(), reader.Get<std::uint32_t>()}};
  return reader.Finished() ? std::optional(name) : std::nullopt;
}

// It serves one call, and so has one buffer owner. The channel polls the real link, and sleeps on
// it.
class Circuit::Share final : public Link, BufferOwner {
 public:
  Share(Circuit& circuit, std::shared_ptr<Link> link, int rank, int peer,
        std::function<void(bool)> on_send)
      : circuit_(circuit),
        link_(std::move(link)),
        route_(Route(rank, peer)),
        inbox_(circuit.inboxes_[Route(peer, rank)]),
        on_send_(std::move(on_send)) {}

  std::string_view kind() const override { return link_->kind(); }

  bool Send(const Outgoing& outgoing) override {
    owner_ = outgoing.owner;
    Outgoing routed = outgoing;
    routed.header.group = route_;
    routed.owner = this;
    routed.content = 0;  // Other calls on the link count theirs from 1 too.
    const bool taken = link_->Send(routed);
    on_send_(taken);
    return taken;
  }

  bool Poll(Receiver& receiver) override {
    const bool any = !inbox_.empty();
    while (!inbox_.empty()) {
      Message* message = inbox_.Pop();
      message->header.group = 0;
      receiver.OnMessage(message);
    }
    return any;
  }

  bool Backlogged() const override { return link_->Backlogged(); }
  void Release(Message* message) override { message->link->Release(message); }
  void Flush() override { link_->Flush(); }
  void Withdraw(BufferOwner* /*owner*/) override { link_->Withdraw(this); }
  bool Arm(Watches /*watches*/) override { return inbox_.empty(); }
  void Disarm(Watches /*watches*/) override {}
  void CheckPeer() override {}
  bool Draining() override { return false; }

 private:
  void OnSent(std::uint32_t cookie) override {
    owner_->OnSent(cookie);
    circuit_.Wake();
  }

  Circuit& circuit_;
  const std::shared_ptr<Link> link_;
  const std::uint64_t route_;
  Fifo<Message*>& inbox_;
  const std::function<void(bool)> on_send_;
  BufferOwner* owner_ = nullptr;
};

std::unique_ptr<Link> Circuit::LinkThrough(std::shared_ptr<Link> link, int rank, int peer,
                                           std::function<void(bool)> on_send) {
  return std::make_unique<Share>(*this, std::move(link), rank, peer, std::move(on_send));
}

void Circuit::Deliver(const std::shared_ptr<Link>& link, Message* message) {
  links_.insert(link);
  inboxes_[message->header.group].Push(message);
  // A member that has yet to begin must not hold up the channel.
  if (expected_ != 0) link->MakeRoom();
  Wake();
}

void Circuit::Join(Scheduler& scheduler, int members_here, std::unique_ptr<Member> member) {
  scheduler_ = &scheduler;
  expected_ = (expected_ < 0 ? members_here : std::max(expected_, 1)) - 1;
  members_.push_back(std::move(member));
  Wake();
}

void Circuit::Wake() {
  if (members_.empty() || std::exchange(awake_, true)) return;
  scheduler_->Post([self = shared_from_this()] {
    self->awake_ = false;
    self->Pump();
  });
}

// One round, so that the channels are polled in between. After an abort it goes on to the end,
// which only a device can put off.
void Circuit::Pump() {
  if (std::exchange(pumping_, true)) return;
  const auto self = shared_from_this();
  for (bool again = true; again;) {
    bool moved = false;
    std::vector<std::unique_ptr<Member>> ended;
    for (std::unique_ptr<Member>& member : members_) {
      if (member->Poll(moved)) ended.push_back(std::move(member));
    }
    std::erase(members_, nullptr);
    // What was released may have come on another link than the one that its receiver sends on.
    for (const std::shared_ptr<Link>& link : links_) link->Flush();
    for (const std::unique_ptr<Member>& member : ended) member->Report();
    moved |= !ended.empty();
    again = moved && aborted_;
    if (moved && !aborted_) Wake();
  }
  pumping_ = false;
}

void Circuit::Abort(const Status& cause) {
  aborted_ = true;
  for (const std::unique_ptr<Member>& member : members_) member->Abort(cause);
  DropMessages();
  Pump();
}

void Circuit::DropMessages() {
  for (auto& [route, inbox] : inboxes_) {
    while (!inbox.empty()) {
      Message* message = inbox.Pop();
      message->link->Release(message);
    }
  }
  for (const std::shared_ptr<Link>& link : links_) link->Flush();
}

}  // namespace plait::rendezvous
