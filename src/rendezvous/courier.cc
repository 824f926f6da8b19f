#include "rendezvous/courier.h"

#include <algorithm>

#include "base/try.h"
#include "base/wire.h"
#include "base/wording.h"
#include "mesh/host.h"
#include "transport/stream_link.h"
#include "transport/ucx.h"

namespace plait::rendezvous {
namespace {

constexpr int kTicksPerTimeout = 4;

}  // namespace

std::uint64_t DrawId(Random& random) {
  return WireReader(random.Bytes(8)).Get<std::uint64_t>() | 1;
}

Courier::Courier(Platform platform, const Settings& settings, std::string host_id, Line::Home home,
                 OnBroken on_broken)
    : settings_(settings),
      own_{DrawId(platform.random), std::move(host_id)},
      home_(std::move(home)),
      on_broken_(std::move(on_broken)),
      gate_(platform),
      ticker_(platform.scheduler) {
  gate_.Open({"courier " + settings.token, settings.peer_timeout, kProtocolVersion, settings.tls},
             [this](Connection connection) { Accept(std::move(connection)); });
}

Courier::~Courier() {
  for (const Entry& entry : entries_) entry.line->Break({Code::kCancelled, "this task has ended"});
}

Status Courier::Listen(std::string_view host) {
  if (settings_.transport != Transport::kTcp) {
    PLAIT_TRY(own_.unix_address, gate_.Listen(fmt::format("unix:plait-{:x}", own_.incarnation)));
  }
  if (host.empty()) return {};
  PLAIT_TRY(own_.tcp_address, ListenOnFreePort(host, settings_, [&](std::string_view address) {
              return gate_.Listen(address);
            }));
  return {};
}

Courier::Entry& Courier::Add(std::uint64_t peer) {
  Entry& entry = entries_.emplace_back(Entry{std::make_shared<Line>(home_, peer)});
  preferred_[peer] = &entry;
  if (!std::exchange(ticking_, true)) {
    ticker_.Start(settings_.peer_timeout / kTicksPerTimeout, [this] { Tick(); });
  }
  return entry;
}

Courier::Entry* Courier::Find(const Line* line) {
  const auto entry =
      std::ranges::find_if(entries_, [&](const Entry& it) { return it.line.get() == line; });
  return entry == entries_.end() ? nullptr : &*entry;
}

Line& Courier::LineTo(const Endpoint& peer) {
  if (const auto known = preferred_.find(peer.incarnation); known != preferred_.end()) {
    return *known->second->line;
  }
  Entry& entry = Add(peer.incarnation);
  // UCX is for between hosts. A cluster on loopback uses it too, so that it can be tried out.
  const bool ucx = settings_.transport == Transport::kUcx;
  const bool near = peer.host_id == own_.host_id && !peer.unix_address.empty() &&
                    settings_.transport != Transport::kTcp &&
                    !(ucx && peer.tcp_address.starts_with("tcp:127."));
  const std::string address = near ? peer.unix_address : peer.tcp_address;
  entry.awaits_caller = address.empty();
  if (entry.awaits_caller) return *entry.line;
  if (!near && settings_.transport == Transport::kShm) {
    entry.line->Break(Invalid("PLAIT_TRANSPORT is shm, but the two cannot share memory"));
    return *entry.line;
  }
  const Introduction introduction = {ucx && !near ? Purpose::kUcxCourier : Purpose::kCourier,
                                     static_cast<int>(own_.incarnation >> 32),
                                     static_cast<int>(own_.incarnation)};
  gate_.Dial(address, introduction,
             [this, weak = std::weak_ptr(entry.line), address](Result<Connection> connection) {
               Entry* dialled = Find(weak.lock().get());
               if (dialled == nullptr) return;
               const Status status = connection.ok() ? Upgrade(*dialled, *std::move(connection))
                                                     : connection.status();
               if (!status.ok()) dialled->line->Break(status.WithContext(address));
             });
  return *entry.line;
}

void Courier::Accept(Connection connection) {
  const Introduction& caller = connection.introduction;
  if (caller.purpose != Purpose::kCourier && caller.purpose != Purpose::kUcxCourier) return;
  const std::uint64_t peer =
      static_cast<std::uint64_t>(caller.from) << 32 | static_cast<std::uint32_t>(caller.to);
  const auto known = preferred_.find(peer);
  const bool awaited =
      known != preferred_.end() && std::exchange(known->second->awaits_caller, false);
  Entry& entry = awaited ? *known->second : Add(peer);
  const Status status = Upgrade(entry, std::move(connection));
  if (!status.ok()) entry.line->Break(status);
}

Status Courier::Upgrade(Entry& entry, Connection connection) {
  std::unique_ptr<Socket>& socket = connection.socket;
  const auto attach = [&entry](Result<std::unique_ptr<Link>> link) {
    Line& line = *entry.line;
    if (link.ok()) Log(LogLevel::kDebug, "{} link to task {:x}", (*link)->kind(), line.peer());
    link.ok() ? line.Attach(*std::move(link)) : line.Break(link.status());
    entry.opening.reset();
  };
  if (!socket->remote().starts_with("unix:")) {
    const bool ucx = connection.introduction.purpose == Purpose::kUcxCourier;
    if (ucx && settings_.tls) return Invalid("links over UCX cannot be encrypted");
    attach(ucx ? MakeUcxLink(std::move(socket), {settings_.first_port, settings_.last_port})
               : MakeStreamLink(std::move(socket)));
    return {};
  }
  // An arena of its own, which goes with the link: a worker outlives many clients.
  PLAIT_TRY(std::shared_ptr<shm::Arena> arena, shm::Arena::Create());
  PLAIT_TRY(entry.opening, shm::Opening::Start(std::move(arena), std::move(socket), attach));
  return {};
}

void Courier::Send(const Endpoint& peer, StepId step, const Key& key, Bundle bundle, OnLeft done) {
  LineTo(peer).Send(step, key, std::move(bundle), std::move(done));
}

void Courier::Withdraw(StepId step) {
  for (const Entry& entry : entries_) entry.line->Withdraw(step);
}

void Courier::Forget(std::uint64_t incarnation) {
  preferred_.erase(incarnation);
  for (Entry& entry : entries_) {
    if (entry.line->peer() != incarnation) continue;
    entry.forgotten = true;
    entry.line->Break({Code::kUnavailable, "the other side is lost"});
  }
}

// Counting ticks, not time, spares the peers when it is this process that was suspended.
void Courier::Tick() {
  for (const Entry& entry : entries_) {
    if (entry.line->Tick() < kTicksPerTimeout) continue;
    entry.line->Break({Code::kPeerFailed, fmt::format("nothing came on it for {:g} s",
                                                      Seconds(settings_.peer_timeout))});
  }
  ticking_ = !entries_.empty();
  if (ticking_) ticker_.Start(settings_.peer_timeout / kTicksPerTimeout, [this] { Tick(); });
}

bool Courier::Poll() {
  bool moved = false;
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    moved |= entry->line->Poll();
    const std::shared_ptr<Line> line = entry->line;
    if (line->broken().ok()) {
      ++entry;
      continue;
    }
    const auto known = preferred_.find(line->peer());
    if (known != preferred_.end() && known->second == &*entry) preferred_.erase(known);
    const bool news = !entry->forgotten;
    entry = entries_.erase(entry);
    if (news) on_broken_(line->peer(), line->broken());
    line->Close();
    moved = true;
  }
  return moved;
}

bool Courier::Arm(std::vector<pollfd>& watches) {
  bool quiet = true;
  for (Entry& entry : entries_) {
    Link* link = entry.line->link();
    entry.armed = link != nullptr && !entry.line->Paused();
    quiet &= entry.line->broken().ok();
    if (!entry.armed) continue;
    watches.resize(watches.size() + 2, {-1, 0, 0});
    quiet &= link->Arm(std::span(watches).last<2>());
  }
  return quiet;
}

void Courier::Disarm(std::span<pollfd> watches) {
  for (Entry& entry : entries_) {
    if (!std::exchange(entry.armed, false)) continue;
    entry.line->link()->Disarm(watches.first<2>());
    watches = watches.subspan(2);
  }
}

std::size_t Courier::transfers() const {
  std::size_t count = 0;
  for (const Entry& entry : entries_) count += entry.line->transfers();
  return count;
}

}  // namespace plait::rendezvous
