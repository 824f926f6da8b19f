#include "collective/join_listener.h"

#include "base/per_process.h"
#include "base/try.h"
#include "base/wording.h"
#include "node/host.h"
#include "transport/socket_address.h"

namespace plait {
namespace {

std::string HostOfAddress(const std::string& address) {
  const Result<SocketAddress> parsed = SocketAddress::Parse(address);
  return parsed.ok() && address.starts_with("tcp:") ? parsed->host() : "";
}

JoinOffer OfferOf(const Roster& roster, int rank, const Settings& settings) {
  const Roster::Member& own = roster.members[rank];
  const std::string host = TcpHostOf(own);
  // A rank that began alone has had no use for TCP.
  const Reach reach = !host.empty() && !IsLoopback(host)                  ? Reach::kOutward
                      : !host.empty() || own.transport == Transport::kTcp ? Reach::kLoopback
                                                                          : Reach::kUnix;
  return {roster.Describe(rank), own.host_id, host, reach, settings.tls != nullptr};
}

bool Guarded(const Settings& settings) { return !settings.token.empty() || settings.tls; }

}  // namespace

std::string TcpHostOf(const Roster::Member& member) { return HostOfAddress(member.tcp_address); }

Result<std::string> HostFor(Reach reach, const std::string& present, const std::string& toward,
                            const Settings& settings) {
  if (reach == Reach::kOutward && (present.empty() || IsLoopback(present)))
    return OutwardHost(settings.interfaces, toward);
  return present.empty() && reach == Reach::kLoopback ? "127.0.0.1" : present;
}

Handshake::Terms JoinTerms(const Settings& settings) {
  return {settings.token, settings.peer_timeout, kProtocolVersion, settings.tls};
}

Status CheckGuarded(std::span<const std::string> addresses, const Settings& settings) {
  for (const std::string& address : addresses) {
    if (Guarded(settings) || address.starts_with("unix:")) continue;
    return Invalid("joining at {} needs PLAIT_TOKEN or TLS on every rank, or anybody could join",
                   address);
  }
  return {};
}

Result<std::shared_ptr<JoinListener>> JoinListener::Create(const Settings& settings, bool listed,
                                                           const Roster& roster, int rank) {
  PLAIT_TRY(std::shared_ptr<Node> node, Node::OfThisProcess());
  const std::shared_ptr<JoinListener> listener(
      new JoinListener(std::move(node), settings, listed, OfferOf(roster, rank, settings)),
      [depth = fork_depth.load(std::memory_order_relaxed)](JoinListener* it) {
        if (depth == fork_depth.load(std::memory_order_relaxed)) delete it;
      });
  const MutexLock lock(listener->mutex_);
  listener->TakeListedAddress();
  return listener;
}

JoinListener::JoinListener(std::shared_ptr<Node> node, Settings settings, bool listed,
                           const JoinOffer& offer)
    : node_(std::move(node)),
      settings_(std::move(settings)),
      service_(node_->Make<JoinService>(node_->platform(), JoinTerms(settings_), offer)),
      seeking_(listed),
      own_host_(offer.tcp_host) {}

Result<std::string> JoinListener::Listen(std::string_view address) const {
  Result<std::string> bound = std::string();
  node_->platform().scheduler.Run([&] { bound = service_->Listen(address); });
  return bound;
}

void JoinListener::TakeListedAddress() {
  for (std::size_t i = 0; seeking_ && i < settings_.join_addresses.size(); ++i) {
    const Result<SocketAddress> listed = SocketAddress::Parse(settings_.join_addresses[i]);
    if (!listed.ok()) continue;
    // A host's own name often means loopback on that host alone.
    const bool renamed = listed->family() != AF_UNIX && listed->loopback() && !own_host_.empty() &&
                         settings_.join_addresses[i].starts_with(fmt::format("tcp:{}", HostName()));
    const Result<std::string> bound =
        Listen(renamed ? TcpAddress(own_host_, listed->port()) : listed->ToString());
    seeking_ = !bound.ok();
    if (bound.ok() && address_.empty()) address_ = *bound;
  }
}

Result<std::string> JoinListener::address() {
  const MutexLock lock(mutex_);
  // What `plait run` has listed serves only this host, and passes to another rank in time.
  if (address_.starts_with("tcp:") || asked_) return address_;
  const Result<std::string> host = HostFor(Reach::kOutward, own_host_, "", settings_);
  const auto listen = [this](std::string_view at) { return Listen(at); };
  PLAIT_TRY(address_, host.ok() && Guarded(settings_) && settings_.transport != Transport::kShm
                          ? ListenOnFreePort(*host, settings_, listen)
                          : listen("unix:plait-join-" + Hex(SystemRandom().Bytes(12))));
  asked_ = true;
  return address_;
}

std::string JoinListener::tcp_host() {
  const MutexLock lock(mutex_);
  return HostOfAddress(address_);
}

std::vector<Roster::Member> JoinListener::Newcomers(Reach reach) const {
  std::vector<Roster::Member> newcomers;
  node_->platform().scheduler.Run([&] { newcomers = service_->Newcomers(reach); });
  return newcomers;
}

void JoinListener::BeginEpoch(const std::string& group, const Survivors& survivors) {
  const JoinOffer offer = OfferOf(*survivors.roster, survivors.rank, settings_);
  node_->platform().scheduler.Run([&] { service_->BeginEpoch(group, survivors, offer); });
  const MutexLock lock(mutex_);
  own_host_ = offer.tcp_host;
  TakeListedAddress();
}

}  // namespace plait
