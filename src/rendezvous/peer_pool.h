// Carries a task's bundles to other tasks. It opens a channel when one is first needed, of the best
// kind for the pair, and says when one has broken.
#pragma once

#include <list>

#include "base/reactor.h"
#include "node/connector.h"
#include "node/settings.h"
#include "rendezvous/channel.h"
#include "transport/open_link.h"

namespace plait::rendezvous {

// Where a task takes links. One without addresses, a client, must dial by itself.
struct Endpoint {
  std::uint64_t incarnation = 0;
  std::string host_id;
  std::string unix_address;   // Empty if it wants TCP.
  std::string tcp_address;    // As the task sees itself.
  std::string given_address;  // As a client reaches it, which may be through a published port.
};

// Lives on the platform's scheduler.
class PeerPool final : public Poller {
 public:
  // What was sent to or by that incarnation may be lost. It runs before those sends fail.
  using OnBroken = std::function<void(std::uint64_t, const Status&)>;

  PeerPool(Platform platform, const Settings& settings, std::string host_id, Channel::Shared shared,
           OnBroken on_broken);
  ~PeerPool();

  // On a Unix socket unless TCP is forced, and with TCP on `host` if there is one.
  Status Listen(std::string_view host);
  // Instead of that `host`: it takes the callers of a SharedPort that has this address.
  void ListenThrough(std::string tcp_address) { own_.tcp_address = std::move(tcp_address); }
  void Admit(std::unique_ptr<Socket> socket) { connector_.Admit(std::move(socket)); }
  const Endpoint& endpoint() const { return own_; }

  // Dials unless there is one.
  Channel& ChannelTo(const Endpoint& peer);
  // Asks for a Poll.
  void Wake() const { shared_.wake(); }
  void Withdraw(StepId step);
  // For a peer that is known to be lost. Nothing is reported.
  void Forget(std::uint64_t incarnation);

  bool Poll() override;
  bool Arm(std::vector<pollfd>& watches) override;
  void Disarm(std::span<pollfd> watches) override;

  std::uint64_t bundles_sent() const { return shared_.bundles_sent; }
  std::size_t transfers() const;

 private:
  struct Entry {
    std::shared_ptr<Channel> channel;
    std::unique_ptr<shm::Opening> opening;
    std::string setbacks;  // Of dialling, as the end of a sentence.
    bool awaits_caller = false;
    bool forgotten = false;
    bool armed = false;
  };

  // One channel's tries at its peer's addresses.
  struct Dialing {
    std::weak_ptr<Channel> channel;
    Introduction introduction;
    std::deque<std::pair<std::string, Duration>> tries;  // Each with its timeout.
    Status failure;
  };

  Handshake::Terms TermsFor(std::uint64_t acceptor, Duration timeout) const;
  void Dial(Dialing dialing, std::uint64_t peer);
  Entry& Add(std::uint64_t peer);
  Entry* Find(const Channel* channel);
  void Accept(Connection connection);
  void Upgrade(Entry& entry, Connection connection);
  void Tick();

  Scheduler& scheduler_;
  const Settings settings_;
  Endpoint own_;
  Channel::Shared shared_;
  const OnBroken on_broken_;
  Connector connector_;
  Timer ticker_;
  bool ticking_ = false;
  std::list<Entry> entries_;                   // They leave only in Poll, and so never while armed.
  std::map<std::uint64_t, Entry*> preferred_;  // Both ends may have dialled.
};

// For an incarnation or a context. Never 0.
std::uint64_t DrawId(Random& random);

}  // namespace plait::rendezvous
