#include "mesh/socket_store.h"

#include <list>
#include <map>

#include "base/wire.h"
#include "mesh/channel.h"
#include "mesh/gate.h"
#include "transport/socket_address.h"
#include "transport/system_network.h"

namespace plait {
namespace {

using Entries = std::map<std::string, std::string, std::less<>>;

std::string Encode(const std::string& key, const std::string& value) {
  return WireWriter().PutString(key).PutString(value).bytes();
}

// Returns whether the entry was new.
bool Insert(std::string_view frame, Entries& entries) {
  WireReader reader(frame);
  const std::string_view key = reader.GetString();
  const std::string_view value = reader.GetString();
  return reader.Finished() && entries.emplace(key, value).second;
}

// A gate on an event loop of its own.
struct Station {
  explicit Station(std::unique_ptr<EventLoop> made)
      : loop(std::move(made)), network(*loop), gate({*loop, network, SystemRandom()}) {}

  std::unique_ptr<EventLoop> loop;
  SystemNetwork network;
  Gate gate;
};

class Relay {
 public:
  explicit Relay(std::unique_ptr<EventLoop> loop) : station_(std::move(loop)) {}
  ~Relay() { station_.loop->Stop(); }

  Status Start(std::string_view address, Handshake::Terms terms, int round, int ranks) {
    PLAIT_RETURN_IF_ERROR(station_.gate.Listen(address).status());
    const auto accept = [this, round](Connection connection) {
      const Introduction& caller = connection.introduction;
      if (caller.purpose == Purpose::kStore && caller.to == round)
        Add(std::move(connection.socket));
    };
    station_.gate.Open(std::move(terms), accept, ranks);
    return station_.loop->Start("plait-store");
  }

 private:
  void Add(std::unique_ptr<Socket> socket) {
    const auto client = clients_.emplace(clients_.end());
    *client = std::make_unique<Channel>(
        std::move(socket),
        [this](std::string_view frame) {
          if (entries_.size() >= 4 * std::size_t{kMostRanks} || !Insert(frame, entries_)) return;
          for (const auto& channel : clients_) channel->Send(frame);
        },
        [this, client](const Status& /*why*/) { clients_.erase(client); });
    for (const auto& [key, value] : entries_) (*client)->Send(Encode(key, value));
  }

  Station station_;
  Entries entries_;
  std::list<std::unique_ptr<Channel>> clients_;
};

// Its loop runs only inside Get, which start-up calls until all entries are there.
class SocketStore final : public Store {
 public:
  SocketStore(std::unique_ptr<EventLoop> loop, std::unique_ptr<Relay> relay, std::string address,
              Handshake::Terms terms, Introduction introduction)
      : relay_(std::move(relay)),
        station_(std::move(loop)),
        address_(std::move(address)),
        introduction_(introduction) {
    station_.gate.Open(std::move(terms), nullptr);
  }

  Status Set(const std::string& key, const std::string& value) override {
    own_.push_back(Encode(key, value));
    if (channel_) channel_->Send(own_.back());
    return {};
  }

  Result<std::optional<std::string>> Get(const std::string& key) override {
    if (!entries_.contains(key)) {
      if (!channel_ && !dialing_) Dial();
      constexpr int kMostTurns = 4;
      for (int turn = 0; turn < kMostTurns; ++turn) station_.loop->RunOnce(Duration::zero());
    }
    PLAIT_RETURN_IF_ERROR(refusal_);
    const auto entry = entries_.find(key);
    return entry == entries_.end() ? std::nullopt : std::optional(entry->second);
  }

 private:
  void Dial() {
    dialing_ = true;
    station_.gate.Dial(address_, introduction_, [this](Result<Connection> connection) {
      dialing_ = false;
      if (!connection.ok()) {
        // Rank 0 may simply not be there yet.
        const Code code = connection.status().code();
        if (code != Code::kMismatch && code != Code::kResourceExhausted) return;
        refusal_ = connection.status().WithContext(
            fmt::format("cannot use the store of rank 0 at {}", address_));
        return;
      }
      channel_ = std::make_unique<Channel>(
          std::move(connection->socket),
          [this](std::string_view frame) { Insert(frame, entries_); },
          [this](const Status& /*why*/) { channel_.reset(); });
      for (const std::string& frame : own_) channel_->Send(frame);
    });
  }

  std::unique_ptr<Relay> relay_;
  Station station_;
  const std::string address_;
  const Introduction introduction_;
  std::unique_ptr<Channel> channel_;
  bool dialing_ = false;
  Status refusal_;
  std::vector<std::string> own_;
  Entries entries_;
};

// Rank 0's name may mean loopback to itself and something else to the other hosts.
Result<std::string> ListeningAddress(const std::string& address) {
  const Result<SocketAddress> parsed = SocketAddress::Parse(address);
  if (!parsed.ok()) return parsed.status();
  if (parsed->family() == AF_UNIX || !parsed->loopback()) return address;
  return fmt::format("tcp:{}{}", parsed->family() == AF_INET ? "0.0.0.0" : "::",
                     address.substr(address.rfind(':')));
}

}  // namespace

Result<std::shared_ptr<Store>> OpenSocketStore(const Placement& placement, const Settings& settings,
                                               int round) {
  // A caller runs its loop only between polls, so it gets more time than a peer would.
  const Handshake::Terms terms = {settings.token, std::chrono::seconds(60)};
  const Result<std::string> own_address = ListeningAddress(placement.store_address);
  if (!own_address.ok()) return own_address.status().WithContext("MASTER_ADDR is not usable");

  std::unique_ptr<Relay> relay;
  if (placement.rank == 0) {
    Result<std::unique_ptr<EventLoop>> loop = EventLoop::Create();
    if (!loop.ok()) return loop.status();
    relay = std::make_unique<Relay>(*std::move(loop));
    PLAIT_RETURN_IF_ERROR(relay->Start(*own_address, terms, round, placement.size)
                              .WithContext("rank 0 cannot open the store (is another job or "
                                           "another rank 0 using this MASTER_PORT?)"));
  }
  Result<std::unique_ptr<EventLoop>> loop = EventLoop::Create();
  if (!loop.ok()) return loop.status();
  return std::shared_ptr<Store>(new SocketStore(*std::move(loop), std::move(relay),
                                                placement.store_address, terms,
                                                {Purpose::kStore, placement.rank, round}));
}

}  // namespace plait
