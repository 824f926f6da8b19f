// The store of a job that brings none. Rank 0 relays each entry to every process, which keeps a
// copy of them all; the first value of a key stands.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>

#include "node/connector.h"
#include "node/frame_socket.h"
#include "plait/store.h"

namespace plait {

using StoreEntries = std::map<std::string, std::string, std::less<>>;

// It serves on the process's node.
class Relay {
 public:
  static Result<std::unique_ptr<Relay>> Create();
  explicit Relay(std::shared_ptr<Node> node)
      : node_(std::move(node)), server_(node_->Make<Server>(node_->platform())) {}

  Result<std::string> Listen(std::string_view address) {
    return server_->connector.Listen(address);
  }
  // Serves one start-up of each rank: the first that calls. A rank's `round` need not be that of
  // rank 0, since either may have tried before while the other was not there.
  void Start(const Handshake::Terms& terms, int round, int ranks);

 private:
  struct Server {
    explicit Server(Platform platform) : connector(platform) {}
    void Add(std::unique_ptr<Socket> socket);

    Connector connector;
    StoreEntries entries;
    std::map<int, int> rounds;  // By rank.
    std::list<std::unique_ptr<FrameSocket>> clients;
  };

  const std::shared_ptr<Node> node_;
  const Resident<Server> server_;
};

// Not thread-safe. Its loop runs only inside Connect and Get, which start-up calls again and again.
class SocketStore final : public Store {
 public:
  // It tries all `addresses` at once, and keeps the first that answers. `relay` may be null.
  static Result<std::shared_ptr<SocketStore>> Create(std::unique_ptr<Relay> relay,
                                                     const std::vector<std::string>& addresses,
                                                     Handshake::Terms terms,
                                                     Introduction introduction);
  explicit SocketStore(std::unique_ptr<EventLoop> loop) : loop_(std::move(loop)) {}

  // Returns whether it is connected by now. It fails only where waiting cannot help.
  Result<bool> Connect();
  // " at ADDRESS: why", for each address.
  std::string trouble() const;
  // Numeric. Empty on a Unix socket.
  const std::string& host() const { return host_; }

  Status Set(const std::string& key, const std::string& value) override;
  Result<std::optional<std::string>> Get(const std::string& key) override;

 private:
  struct Way {
    std::string address;
    bool dialing = false;
    Status failure;
  };

  void Dial(Way& way);

  std::unique_ptr<Relay> relay_;
  const std::unique_ptr<EventLoop> loop_;
  SystemNetwork network_{*loop_};
  Connector connector_{{*loop_, network_, SystemRandom()}};
  StoreEntries entries_;
  std::vector<Way> ways_;
  TimePoint give_up_ = kNever;
  Introduction introduction_;
  std::unique_ptr<FrameSocket> frames_;
  std::string host_;
  std::vector<std::string> own_;
};

}  // namespace plait
