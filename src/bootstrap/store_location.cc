#include "bootstrap/store_location.h"

#include <fmt/format.h>

#include <thread>

#include "base/log.h"
#include "base/try.h"
#include "base/wording.h"
#include "bootstrap/socket_store.h"
#include "node/host.h"
#include "transport/socket_address.h"

namespace plait {
namespace {

// A caller runs its loop only between polls, so it gets more time than a peer would.
constexpr Duration kHandshakeTime = std::chrono::seconds(60);
constexpr std::size_t kMostAddresses = 8;

// A name may mean loopback or nothing to rank 0, and something else to the other hosts.
Result<std::string> ListenForAll(Relay& relay, std::string_view host, int port) {
  if (!IsLoopback(host) && IsOwnHost(host)) return relay.Listen(TcpAddress(host, port));
  Result<std::string> both = relay.Listen(TcpAddress("::", port));
  return both.ok() ? both : relay.Listen(TcpAddress("0.0.0.0", port));
}

std::string NameOfRound(int round) { return fmt::format("plait-store-{}", round); }

// What it publishes is a secret and its addresses, with commas between.
Status Advertise(Relay& relay, const Placement& placement, const Settings& settings, int round,
                 const std::string& secret) {
  PLAIT_TRY(const std::string own, ListenOnFreePort("::", settings, [&](std::string_view at) {
              return ListenForAll(relay, "", SocketAddress::Parse(at)->port());
            }));
  std::vector<std::string> words = {secret};
  for (const Interface& it : settings.interfaces.empty() ? Interfaces() : settings.interfaces) {
    if (IsLoopback(it.host) || words.size() > kMostAddresses) continue;
    words.push_back(TcpAddress(it.host, SocketAddress::Parse(own)->port()));
  }
  return Publish(placement.names, NameOfRound(round), fmt::format("{}", fmt::join(words, ",")));
}

class StoreFinder {
 public:
  StoreFinder(const Placement& placement, const Settings& settings, const Patience& patience)
      : placement_(placement), settings_(settings), patience_(patience) {}

  // Fails when it is time to give up. `trouble` is what has kept it from the store so far.
  Status Pause(const std::string& trouble) {
    const TimePoint now = SystemClock().Now();
    const std::string why =
        fmt::format("rank {} cannot reach its store{}", placement_.rank, trouble);
    if (now >= patience_.deadline) {
      return {
          Code::kDeadlineExceeded,
          fmt::format("rank 0 of {} did not join before the deadline: {}", placement_.size, why),
          {0}};
    }
    if (patience_.interrupted && patience_.interrupted()) {
      return {Code::kCancelled,
              fmt::format("rank {} was interrupted", placement_.rank),
              {placement_.rank}};
    }
    if (now - began_ >= settings_.stall_warning && !std::exchange(warned_, true)) {
      Log(LogLevel::kWarning, "rank 0 has not come for {:g} s: {}",
          Seconds(settings_.stall_warning), why);
    }
    std::this_thread::sleep_for(pause_);
    pause_ = std::min<Duration>(pause_ * 5 / 4, std::chrono::milliseconds(20));
    return {};
  }

  Result<std::vector<std::string>> Advertised(int round) {
    while (true) {
      PLAIT_TRY(const std::optional<std::string> text,
                LookUp(placement_.names, NameOfRound(round)));
      if (text) return Split(*text, ',');
      PLAIT_RETURN_IF_ERROR(Pause(", whose address it has not given to mpirun"));
    }
  }

 private:
  const Placement& placement_;
  const Settings& settings_;
  const Patience& patience_;
  const TimePoint began_ = SystemClock().Now();
  Duration pause_ = std::chrono::microseconds(100);
  bool warned_ = false;
};

}  // namespace

int StorePort(int wanted, const Settings& settings) {
  const int first = settings.first_port;
  const int last = settings.last_port;
  if (first == 0 || (wanted >= first && wanted <= last)) return wanted;
  return last - wanted % ((last - first) / 4 + 1);
}

Result<StoreLocation> OpenStore(const Placement& placement, const Settings& settings, int round,
                                const Patience& patience) {
  Handshake::Terms terms = {
      .secret = settings.token, .timeout = kHandshakeTime, .tls = settings.tls};
  const bool advertised = placement.names != NameService::kNone;
  const int port = StorePort(placement.port, settings);
  const std::string local =
      "unix:plait-store-" +
      (placement.socket_name.empty() ? Hex(SystemRandom().Bytes(12)) : placement.socket_name);
  std::vector<std::string> addresses = {local};
  std::unique_ptr<Relay> relay;
  StoreFinder finder(placement, settings, patience);
  if (placement.rank == 0) {
    PLAIT_TRY(relay, Relay::Create());
    const std::string secret = advertised ? Hex(SystemRandom().Bytes(16)) : "";
    Status opened = relay->Listen(local).status();
    if (opened.ok() && placement.socket_name.empty()) {
      opened = advertised ? Advertise(*relay, placement, settings, round, secret)
                          : ListenForAll(*relay, placement.host, port).status();
    }
    PLAIT_RETURN_IF_ERROR(opened.WithContext(
        "rank 0 cannot open the store (is another job or another rank 0 using this MASTER_PORT?)"));
    if (placement.may_span_hosts) {
      // A job that is on one host after all does not need the port, which may be taken.
      const Status wider = ListenForAll(*relay, placement.host, port).status();
      if (!wider.ok()) Log(LogLevel::kWarning, "only this host can join: {}", wider.message());
    }
    terms.secret += secret;
    relay->Start(terms, round, placement.size);
  } else if (advertised) {
    PLAIT_TRY(addresses, finder.Advertised(round));
    terms.secret += addresses[0];
    addresses.erase(addresses.begin());
  } else if (placement.socket_name.empty()) {
    // A host's own name may be in no table at all.
    const bool here = placement.host == HostName() &&
                      !SocketAddress::Parse(TcpAddress(placement.host, port)).ok();
    addresses = {TcpAddress(here ? "127.0.0.1" : placement.host, port)};
  }
  PLAIT_TRY(const std::shared_ptr<SocketStore> store,
            SocketStore::Create(std::move(relay), addresses, terms,
                                {Purpose::kStore, placement.rank, round}));
  while (true) {
    PLAIT_TRY(const bool connected, store->Connect());
    if (connected) break;
    PLAIT_RETURN_IF_ERROR(finder.Pause(store->trouble()));
  }
  return StoreLocation{store, placement.rank, placement.size,
                       store->host().empty() ? placement.host : store->host()};
}

}  // namespace plait
