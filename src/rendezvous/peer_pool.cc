#include "rendezvous/peer_pool.h"

#include <algorithm>

#include "base/try.h"
#include "base/wire.h"
#include "base/wording.h"
#include "node/host.h"

namespace plait::rendezvous {
namespace {

constexpr int kTicksPerTimeout = 4;
constexpr Duration kBriefTry = std::chrono::seconds(2);

}  // namespace

std::uint64_t DrawId(Random& random) {
  return WireReader(random.Bytes(8)).Get<std::uint64_t>() | 1;
}

PeerPool::PeerPool(Platform platform, const Settings& settings, std::string host_id,
                   Channel::Shared shared, OnBroken on_broken)
    : scheduler_(platform.scheduler),
      settings_(settings),
      own_{DrawId(platform.random), std::move(host_id)},
      shared_(std::move(shared)),
      on_broken_(std::move(on_broken)),
      connector_(platform),
      ticker_(platform.scheduler) {
  connector_.Open(TermsFor(own_.incarnation, settings.peer_timeout),
                  [this](Connection connection) { Accept(std::move(connection)); });
}

// Seen from another host, an address may be that of another task.
Handshake::Terms PeerPool::TermsFor(std::uint64_t acceptor, Duration timeout) const {
  return {fmt::format("rendezvous {:016x} {}", acceptor, settings_.token), timeout,
          kProtocolVersion, settings_.tls, true};
}

PeerPool::~PeerPool() {
  for (const Entry& entry : entries_)
    entry.channel->Break({Code::kCancelled, "this task has ended"});
}

Status PeerPool::Listen(std::string_view host) {
  if (settings_.transport != Transport::kTcp) {
    PLAIT_TRY(own_.unix_address,
              connector_.Listen(fmt::format("unix:plait-{:x}", own_.incarnation)));
  }
  if (host.empty()) return {};
  PLAIT_TRY(own_.tcp_address, ListenOnFreePort(host, settings_, [&](std::string_view address) {
              return connector_.Listen(address);
            }));
  return {};
}

PeerPool::Entry& PeerPool::Add(std::uint64_t peer) {
  Entry& entry = entries_.emplace_back(Entry{std::make_shared<Channel>(shared_, peer)});
  preferred_[peer] = &entry;
  if (!std::exchange(ticking_, true)) {
    ticker_.Start(settings_.peer_timeout / kTicksPerTimeout, [this] { Tick(); });
  }
  return entry;
}

PeerPool::Entry* PeerPool::Find(const Channel* channel) {
  const auto entry =
      std::ranges::find_if(entries_, [&](const Entry& it) { return it.channel.get() == channel; });
  return entry == entries_.end() ? nullptr : &*entry;
}

Channel& PeerPool::ChannelTo(const Endpoint& peer) {
  if (const auto known = preferred_.find(peer.incarnation); known != preferred_.end()) {
    return *known->second->channel;
  }
  Entry& entry = Add(peer.incarnation);
  // UCX is for between hosts. A cluster on loopback uses it too, so that it can be tried out.
  const bool ucx = settings_.transport == Transport::kUcx;
  const bool near = peer.host_id == own_.host_id && !peer.unix_address.empty() &&
                    settings_.transport != Transport::kTcp &&
                    !(ucx && peer.tcp_address.starts_with("tcp:127."));
  std::vector<std::string> addresses = {near ? peer.unix_address : peer.tcp_address};
  entry.awaits_caller = addresses[0].empty();
  if (entry.awaits_caller) return *entry.channel;
  if (!near && settings_.transport == Transport::kShm) {
    entry.channel->Break(Invalid("PLAIT_TRANSPORT is shm, but the two cannot share memory"));
    return *entry.channel;
  }
  const Introduction introduction = {ucx && !near ? Purpose::kUcxRendezvous : Purpose::kRendezvous,
                                     static_cast<int>(own_.incarnation >> 32),
                                     static_cast<int>(own_.incarnation)};
  if (!near && !peer.given_address.empty() && peer.given_address != peer.tcp_address) {
    const bool client = own_.tcp_address.empty();
    addresses.insert(client ? addresses.begin() : addresses.end(), peer.given_address);
  }
  // An address that is silent must not use up the other's time.
  const Duration timeout = addresses.size() == 1 ? settings_.peer_timeout
                                                 : std::min(kBriefTry, settings_.peer_timeout / 4);
  Dialing dialing = {entry.channel, introduction};
  for (const std::string& address : addresses) dialing.tries.emplace_back(address, timeout);
  Dial(std::move(dialing), peer.incarnation);
  return *entry.channel;
}

void PeerPool::Dial(Dialing dialing, std::uint64_t peer) {
  const auto [address, timeout] = dialing.tries.front();
  const Introduction introduction = dialing.introduction;
  auto done = [this, peer, dialing = std::move(dialing)](Result<Connection> connection) mutable {
    Entry* dialled = Find(dialing.channel.lock().get());
    if (dialled == nullptr) return;
    if (connection.ok()) return Upgrade(*dialled, *std::move(connection));
    const auto [tried, patience] = dialing.tries.front();
    dialing.tries.pop_front();
    const Status& status = connection.status();
    const std::string_view earlier = dialing.failure.message();
    dialing.failure =
        status.WithContext(earlier.empty() ? tried : fmt::format("{}, and {}", earlier, tried));
    dialled->setbacks = fmt::format(" ({})", dialing.failure.message());
    if (status.code() == Code::kDeadlineExceeded && patience < settings_.peer_timeout)
      dialing.tries.emplace_back(tried, settings_.peer_timeout);
    dialing.tries.empty() ? dialled->channel->Break(dialing.failure)
                          : Dial(std::move(dialing), peer);
  };
  connector_.DialOn(TermsFor(peer, timeout), address, introduction, std::move(done));
}

void PeerPool::Accept(Connection connection) {
  const Introduction& caller = connection.introduction;
  if (caller.purpose != Purpose::kRendezvous && caller.purpose != Purpose::kUcxRendezvous) return;
  const std::uint64_t peer =
      static_cast<std::uint64_t>(caller.from) << 32 | static_cast<std::uint32_t>(caller.to);
  const auto known = preferred_.find(peer);
  const bool awaited =
      known != preferred_.end() && std::exchange(known->second->awaits_caller, false);
  Upgrade(awaited ? *known->second : Add(peer), std::move(connection));
}

void PeerPool::Upgrade(Entry& entry, Connection connection) {
  const bool ucx = connection.introduction.purpose == Purpose::kUcxRendezvous;
  const Medium medium = connection.socket->remote().starts_with("unix:") ? Medium::kSharedMemory
                        : ucx                                            ? Medium::kUcx
                                                                         : Medium::kSocket;
  if (medium == Medium::kUcx && settings_.tls)
    return entry.channel->Break(Invalid("links over UCX cannot be encrypted"));
  const auto attach = [&entry](Result<std::unique_ptr<Link>> link) {
    Channel& channel = *entry.channel;
    if (link.ok()) Log(LogLevel::kDebug, "{} link to task {:x}", (*link)->kind(), channel.peer());
    link.ok() ? channel.Attach(*std::move(link)) : channel.Break(link.status());
    entry.opening.reset();
  };
  // An arena of its own, which goes with the link: a worker outlives many clients.
  std::shared_ptr<shm::Arena> arena;
  entry.opening = OpenLink(scheduler_, std::move(connection.socket), medium,
                           {settings_.first_port, settings_.last_port}, arena, attach);
}

void PeerPool::Withdraw(StepId step) {
  for (const Entry& entry : entries_) entry.channel->Withdraw(step);
}

void PeerPool::Forget(std::uint64_t incarnation) {
  preferred_.erase(incarnation);
  for (Entry& entry : entries_) {
    if (entry.channel->peer() != incarnation) continue;
    entry.forgotten = true;
    entry.channel->Break({Code::kUnavailable, "the other side is lost"});
  }
}

// Counting ticks, not time, spares the peers when it is this process that was suspended.
void PeerPool::Tick() {
  for (const Entry& entry : entries_) {
    if (entry.channel->Tick() < kTicksPerTimeout) continue;
    entry.channel->Break(
        {Code::kPeerFailed,
         fmt::format("nothing came on it for {:g} s{}", Seconds(settings_.peer_timeout),
                     entry.channel->link() == nullptr ? entry.setbacks : "")});
  }
  ticking_ = !entries_.empty();
  if (ticking_) ticker_.Start(settings_.peer_timeout / kTicksPerTimeout, [this] { Tick(); });
}

bool PeerPool::Poll() {
  bool moved = false;
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    moved |= entry->channel->Poll();
    const std::shared_ptr<Channel> channel = entry->channel;
    if (channel->broken().ok()) {
      ++entry;
      continue;
    }
    const auto known = preferred_.find(channel->peer());
    if (known != preferred_.end() && known->second == &*entry) preferred_.erase(known);
    const bool news = !entry->forgotten;
    entry = entries_.erase(entry);
    if (news) on_broken_(channel->peer(), channel->broken());
    channel->Close();
    moved = true;
  }
  return moved;
}

bool PeerPool::Arm(std::vector<pollfd>& watches) {
  bool quiet = true;
  for (Entry& entry : entries_) {
    Link* link = entry.channel->link();
    entry.armed = link != nullptr && !entry.channel->Paused();
    quiet &= entry.channel->broken().ok();
    if (!entry.armed) continue;
    watches.resize(watches.size() + 2, {-1, 0, 0});
    quiet &= link->Arm(std::span(watches).last<2>());
  }
  return quiet;
}

void PeerPool::Disarm(std::span<pollfd> watches) {
  for (Entry& entry : entries_) {
    if (!std::exchange(entry.armed, false)) continue;
    entry.channel->link()->Disarm(watches.first<2>());
    watches = watches.subspan(2);
  }
}

std::size_t PeerPool::transfers() const {
  std::size_t count = 0;
  for (const Entry& entry : entries_) count += entry.channel->transfers();
  return count;
}

}  // namespace plait::rendezvous
