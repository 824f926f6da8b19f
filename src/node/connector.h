// Listens and dials, and lets through only connections that have passed the handshake.
#pragma once

#include <list>
#include <map>
#include <vector>

#include "node/handshake.h"
#include "node/node.h"

namespace plait {

// Lives on the platform's scheduler.
class Connector {
 public:
  using OnConnection = std::function<void(Connection)>;

  explicit Connector(Platform platform) : platform_(platform) {}

  // Returns the address, with its port. Callers wait for an Open after this, and before the first
  // Open any one thread may call it.
  Result<std::string> Listen(std::string_view address);
  // `peers` is how many may rightly be calling at once.
  void Open(Handshake::Terms terms, OnConnection accept, int peers = 0);
  const Handshake::Terms& terms() const { return terms_; }
  // See Listener::on_exhaustion. After Listen.
  void OnExhaustion(const std::function<void(const Status&)>& report) {
    for (const auto& listener : listeners_) listener->on_exhaustion = report;
  }

  // `done` may run before this returns. The error is kPeerFailed only if the other side's system
  // has hung up several times, and so has no such listener any more. After a failure of the network
  // or of this host, it tries again for as long as `go_on` says so, up to about the timeout.
  using GoOn = std::function<bool(const Status&)>;
  void Dial(std::string_view address, Introduction introduction, Handshake::Done done,
            GoOn go_on = nullptr) {
    DialOn(terms_, address, introduction, std::move(done), std::move(go_on));
  }
  void DialOn(Handshake::Terms terms, std::string_view address, Introduction introduction,
              Handshake::Done done, GoOn go_on = nullptr);
  // Takes a caller of a listener that is not its own.
  void Admit(std::unique_ptr<Socket> socket);

 private:
  struct Dialing {
    explicit Dialing(Scheduler& scheduler) : pause(scheduler) {}
    Handshake::Terms terms;
    std::string address;
    Introduction introduction;
    Handshake::Done done;
    GoOn go_on;
    int hang_ups = 0;
    int setbacks = 0;
    std::unique_ptr<Handshake> handshake;
    Timer pause;
  };

  void Attempt(std::list<Dialing>::iterator dialing);
  void NoteStranger(std::string_view address, std::string_view why);

  Platform platform_;
  Handshake::Terms terms_;
  OnConnection accept_;
  std::vector<std::unique_ptr<Listener>> listeners_;
  std::uint64_t last_handshake_ = 0;
  std::map<std::uint64_t, std::unique_ptr<Handshake>> accepting_;
  std::size_t most_unproven_ = 0;
  std::list<Dialing> dialing_;
  TimePoint quiet_until_ = TimePoint::min();
};

}  // namespace plait
