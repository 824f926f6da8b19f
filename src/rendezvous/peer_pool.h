// Carries a task's bundles to other tasks. It opens a channel when one is first needed, of the best
// kind for the pair, and says when one has broken.
#pragma once

#include "node/link_broker.h"
#include "node/link_watch.h"
#include "node/reactor.h"
#include "node/settings.h"
#include "rendezvous/channel.h"

namespace plait::rendezvous {

// Where a task takes links. One without addresses, a client, must dial by itself.
struct Endpoint {
  std::uint64_t incarnation = 0;
  std::string host_id;
  std::string unix_address;    // Empty if it wants TCP.
  std::string tcp_address;     // As the task sees itself.
  std::string given_address;   // As a client reaches it, which may be through a published port.
  bool without_token = false;  // Callers then leave out their own.
};

// Lives on its scheduler, and has its links opened on the node.
class PeerPool final : public Poller {
 public:
  // What was sent to or by that incarnation may be lost. It runs before those sends fail.
  using OnBroken = std::function<void(std::uint64_t, const Status&)>;

  PeerPool(Scheduler& scheduler, Platform node, const Settings& settings, std::string host_id,
           Channel::Shared shared, OnBroken on_broken);
  ~PeerPool();
  // Breaks the channels, and leaves the node. A Poll then drops the links.
  void Close();

  // On a Unix socket unless TCP is forced, and with TCP on `host` if there is one.
  Status Listen(std::string_view host);
  // Instead of that `host`: it takes the callers of a SharedPort that has this address.
  void ListenThrough(std::string tcp_address) { own_.tcp_address = std::move(tcp_address); }
  // On the node.
  void Admit(std::unique_ptr<Socket> socket);
  const Endpoint& endpoint() const { return own_; }

  // A link is not blamed for its silence while `quiet` says that its whole peer is silent.
  void Excuse(std::function<bool(std::uint64_t)> quiet) { quiet_ = std::move(quiet); }

  // Dials unless there is one.
  Channel& ChannelTo(const Endpoint& peer);
  // Asks for a Poll.
  void Wake() const { shared_.wake(); }
  void Withdraw(StepId step);
  // For a peer that is known to be lost. Nothing is reported.
  void Forget(std::uint64_t incarnation);

  bool Poll() override;
  void ListLinks(std::vector<Link*>& links) override;

  std::uint64_t bundles_sent() const { return shared_.bundles_sent; }
  std::size_t transfers() const;

 private:
  using Id = LinkBroker::Id;
  struct OnNode;
  struct Entry {
    std::shared_ptr<Channel> channel;
    std::string setbacks;  // Of dialling, as the end of a sentence.
    bool awaits_caller = false;
    bool forgotten = false;
  };

  Handshake::Terms TermsFor(const Endpoint& acceptor) const;
  Entry& Add(Id id, std::uint64_t peer);
  void OnCaller(Id id, std::uint64_t peer);
  void OnSettled(Id id, Result<std::unique_ptr<Link>> link);
  LinkWatch::Waiting Beat();
  void OnSilent(Id id);

  Scheduler& scheduler_;
  Scheduler& node_;
  const Settings settings_;
  Endpoint own_;
  Channel::Shared shared_;
  const OnBroken on_broken_;
  std::function<bool(std::uint64_t)> quiet_;
  Id last_dialled_ = 0;                    // These are even, and those of callers odd.
  std::map<Id, Entry> entries_;            // They leave only in Poll.
  std::map<std::uint64_t, Id> preferred_;  // By peer. Both ends may have dialled.
  LinkWatch watch_;
  Resident<OnNode> on_node_;
};

// For an incarnation or a context. Never 0.
std::uint64_t DrawId(Random& random);

}  // namespace plait::rendezvous
