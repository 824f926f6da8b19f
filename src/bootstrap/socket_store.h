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
#include "transport/system_network.h"

namespace plait {

// One end: a connector on an event loop of its own, and the entries.
struct StoreEnd {
  explicit StoreEnd(std::unique_ptr<EventLoop> made)
      : loop(std::move(made)), network(*loop), connector({*loop, network, SystemRandom()}) {}

  // Returns whether the entry was new.
  bool Insert(std::string_view frame);

  std::unique_ptr<EventLoop> loop;
  SystemNetwork network;
  Connector connector;
  std::map<std::string, std::string, std::less<>> entries;
};

class Relay {
 public:
  static Result<std::unique_ptr<Relay>> Create();
  explicit Relay(std::unique_ptr<EventLoop> loop) : end_(std::move(loop)) {}
  ~Relay() { end_.loop->Stop(); }

  Result<std::string> Listen(std::string_view address) { return end_.connector.Listen(address); }
  // It serves those of this `round` of start-ups, on a thread of its own.
  Status Start(Handshake::Terms terms, int round, int ranks);

 private:
  void Add(std::unique_ptr<Socket> socket);

  StoreEnd end_;
  std::list<std::unique_ptr<FrameSocket>> clients_;
};

// Not thread-safe. Its loop runs only inside Connect and Get, which start-up calls again and again.
class SocketStore final : public Store {
 public:
  // It tries all `addresses` at once, and keeps the first that answers. `relay` may be null.
  static Result<std::shared_ptr<SocketStore>> Create(std::unique_ptr<Relay> relay,
                                                     const std::vector<std::string>& addresses,
                                                     Handshake::Terms terms,
                                                     Introduction introduction);
  explicit SocketStore(std::unique_ptr<EventLoop> loop) : end_(std::move(loop)) {}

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
  StoreEnd end_;
  std::vector<Way> ways_;
  TimePoint give_up_ = kNever;
  Introduction introduction_;
  std::unique_ptr<FrameSocket> frames_;
  std::string host_;
  std::vector<std::string> own_;
};

}  // namespace plait
