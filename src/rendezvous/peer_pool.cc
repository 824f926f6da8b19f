#include "rendezvous/peer_pool.h"

#include "base/try.h"
#include "base/wire.h"
#include "base/wording.h"
#include "node/host.h"

namespace plait::rendezvous {
namespace {

constexpr int kBeatsPerTimeout = 4;

}  // namespace

std::uint64_t DrawId(Random& random) {
  return WireReader(random.Bytes(8)).Get<std::uint64_t>() | 1;
}

// It posts its news to the pool.
struct PeerPool::OnNode {
  OnNode(PeerPool& owner, Platform node)
      : pool(owner),
        connector(node),
        broker(node.scheduler, connector,
               {{pool.settings_.first_port, pool.settings_.last_port},
                false,  // A worker outlives many clients.
                std::bind_front(&OnNode::OnSettled, this),
                std::bind_front(&OnNode::OnSetback, this)}) {}

  void Open() { connector.Open(pool.TermsFor(pool.own_), std::bind_front(&OnNode::Accept, this)); }

  void Accept(Connection connection) {
    const auto [purpose, high, low] = connection.introduction;
    if (!LinkBroker::IsLink(purpose)) return;
    const auto peer = static_cast<std::uint64_t>(high) << 32 | static_cast<std::uint32_t>(low);
    pool.scheduler_.Post(std::bind_front(&PeerPool::OnCaller, &pool, last_caller += 2, peer));
    broker.Take(last_caller, std::move(connection));
  }

  void OnSettled(Id id, Result<std::unique_ptr<Link>> link, const Socket* /*stream*/) const {
    pool.scheduler_.Post(
        [&pool = pool, id, link = std::make_shared<decltype(link)>(std::move(link))] {
          pool.OnSettled(id, std::move(*link));
        });
  }

  void OnSetback(Id id, const Status& why) const {
    pool.scheduler_.Post([&entries = pool.entries_, id, why] {
      if (entries.contains(id)) entries[id].setbacks = fmt::format(" ({})", why.message());
    });
  }

  PeerPool& pool;
  Connector connector;
  LinkBroker broker;
  Id last_caller = 1;
};

PeerPool::PeerPool(Scheduler& scheduler, Platform node, const Settings& settings,
                   std::string host_id, Channel::Shared shared, OnBroken on_broken)
    : scheduler_(scheduler),
      node_(node.scheduler),
      settings_(settings),
      own_{.incarnation = DrawId(node.random),
           .host_id = std::move(host_id),
           .without_token = settings.token.empty()},
      shared_(std::move(shared)),
      on_broken_(std::move(on_broken)),
      watch_(scheduler, settings.peer_timeout / kBeatsPerTimeout,
             settings.peer_timeout / kBeatsPerTimeout * kBeatsPerTimeout,
             std::bind_front(&PeerPool::Beat, this), std::bind_front(&PeerPool::OnSilent, this)),
      on_node_(new OnNode(*this, node), {&node_}) {
  node_.Run([this] { on_node_->Open(); });
}

PeerPool::~PeerPool() { Close(); }

void PeerPool::Close() {
  on_node_.reset();
  for (const auto& [id, entry] : entries_)
    entry.channel->Break({Code::kCancelled, "this task has ended"});
}

// Seen from another host, an address may be that of another task.
Handshake::Terms PeerPool::TermsFor(const Endpoint& acceptor) const {
  return {fmt::format("rendezvous {:016x} {}", acceptor.incarnation,
                      acceptor.without_token ? "" : settings_.token),
          settings_.peer_timeout, kProtocolVersion, settings_.tls, true};
}

Status PeerPool::Listen(std::string_view host) {
  const auto listen = [&](std::string_view at) { return on_node_->connector.Listen(at); };
  const auto listen_on_both = [&]() -> Status {
    if (settings_.transport != Transport::kTcp) {
      PLAIT_TRY(own_.unix_address, listen(fmt::format("unix:plait-{:x}", own_.incarnation)));
    }
    if (!host.empty()) {
      PLAIT_TRY(own_.tcp_address, ListenOnFreePort(host, settings_, listen));
    }
    on_node_->Open();
    return {};
  };
  Status status;
  node_.Run([&] { status = listen_on_both(); });
  return status;
}

void PeerPool::Admit(std::unique_ptr<Socket> socket) {
  on_node_->connector.Admit(std::move(socket));
}

PeerPool::Entry& PeerPool::Add(Id id, std::uint64_t peer) {
  preferred_[peer] = id;
  return entries_[id] = {std::make_shared<Channel>(shared_, peer)};
}

Channel& PeerPool::ChannelTo(const Endpoint& peer) {
  if (const auto known = preferred_.find(peer.incarnation); known != preferred_.end())
    return *entries_.at(known->second).channel;
  Entry& entry = Add(last_dialled_ += 2, peer.incarnation);
  // UCX is for between hosts. A cluster on loopback uses it too, so that it can be tried out.
  const bool ucx = settings_.transport == Transport::kUcx;
  const bool near = peer.host_id == own_.host_id && !peer.unix_address.empty() &&
                    settings_.transport != Transport::kTcp &&
                    !(ucx && peer.tcp_address.starts_with("tcp:127."));
  entry.awaits_caller = !near && peer.tcp_address.empty();
  if (entry.awaits_caller || !on_node_) return *entry.channel;
  if (!near && settings_.transport == Transport::kShm) {
    entry.channel->Break(Invalid("PLAIT_TRANSPORT is shm, but the two cannot share memory"));
    return *entry.channel;
  }
  std::vector<std::string> far = {peer.tcp_address};
  if (!peer.given_address.empty() && peer.given_address != peer.tcp_address) {
    const bool client = own_.tcp_address.empty();
    far.insert(client ? far.begin() : far.end(), peer.given_address);
  }
  LinkBroker::Route route = {
      TermsFor(peer),
      near ? std::vector{peer.unix_address} : far,
      {ucx ? Purpose::kUcxLink : Purpose::kLink, static_cast<int>(own_.incarnation >> 32),
       static_cast<int>(own_.incarnation)}};
  // It may be on a clone of this host.
  if (near && !peer.tcp_address.empty() && settings_.transport != Transport::kShm)
    route.if_refused = far;
  node_.Post(std::bind_front(&LinkBroker::Dial, &on_node_->broker, last_dialled_, route));
  return *entry.channel;
}

void PeerPool::OnCaller(Id id, std::uint64_t peer) {
  const auto known = preferred_.find(peer);
  if (known == preferred_.end() || !std::exchange(entries_.at(known->second).awaits_caller, false))
    return void(Add(id, peer));
  auto awaiting = entries_.extract(std::exchange(known->second, id));
  awaiting.key() = id;
  entries_.insert(std::move(awaiting));
}

void PeerPool::OnSettled(Id id, Result<std::unique_ptr<Link>> link) {
  const auto entry = entries_.find(id);
  if (entry == entries_.end()) return;
  Channel& channel = *entry->second.channel;
  if (!link.ok()) return channel.Break(link.status());
  Log(LogLevel::kDebug, "{} link to task {:x}", (*link)->kind(), channel.peer());
  channel.Attach(*std::move(link));
}

void PeerPool::Withdraw(StepId step) {
  for (const auto& [id, entry] : entries_) entry.channel->Withdraw(step);
}

void PeerPool::Forget(std::uint64_t incarnation) {
  preferred_.erase(incarnation);
  for (auto& [id, entry] : entries_) {
    if (entry.channel->peer() != incarnation) continue;
    entry.forgotten = true;
    entry.channel->Break({Code::kUnavailable, "the other side is lost"});
  }
}

// A link to a worker may go through a proxy, which confirms what it cannot pass on. So TCP's own
// signs, which ranks go by, would not do.
LinkWatch::Waiting PeerPool::Beat() {
  LinkWatch::Waiting waiting;
  for (const auto& [id, entry] : entries_) {
    const std::uint64_t heard = entry.channel->Beat();
    if (!quiet_ || !quiet_(entry.channel->peer())) waiting[id] = heard;
  }
  return waiting;
}

void PeerPool::OnSilent(Id id) {
  const Entry& entry = entries_.at(id);
  entry.channel->TellUnheard(settings_.peer_timeout);
  entry.channel->Break(
      {Code::kPeerFailed,
       fmt::format("nothing came on it for {:g} s{}", Seconds(settings_.peer_timeout),
                   entry.channel->link() == nullptr ? entry.setbacks : "")});
}

bool PeerPool::Poll() {
  bool moved = false;
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    moved |= entry->second.channel->Poll();
    if (entry->second.channel->broken().ok()) {
      ++entry;
      continue;
    }
    const auto [id, ended] = *entry;
    entry = entries_.erase(entry);
    Channel& channel = *ended.channel;
    const auto known = preferred_.find(channel.peer());
    if (known != preferred_.end() && known->second == id) preferred_.erase(known);
    if (on_node_ && channel.link() == nullptr)
      node_.Post(std::bind_front(&LinkBroker::Drop, &on_node_->broker, id));
    if (!ended.forgotten) on_broken_(channel.peer(), channel.broken());
    channel.Close();
    moved = true;
  }
  return moved;
}

void PeerPool::ListLinks(std::vector<Link*>& links) {
  for (const auto& [id, entry] : entries_) {
    Link* link = entry.channel->link();
    if (link != nullptr && !entry.channel->Paused()) links.push_back(link);
  }
}

std::size_t PeerPool::transfers() const {
  std::size_t count = 0;
  for (const auto& [id, entry] : entries_) count += entry.channel->transfers();
  return count;
}

}  // namespace plait::rendezvous
