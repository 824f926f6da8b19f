// Listens and dials, and lets through only connections that have passed the handshake.
#pragma once

#include <map>
#include <vector>

#include "mesh/handshake.h"

namespace plait {

// What a mesh takes from the world around it.
struct Platform {
  Scheduler& scheduler;
  Network& network;
  Random& random;
};

// Lives on the platform's scheduler.
class Gate {
 public:
  using OnAccept = std::function<void(Connection)>;

  explicit Gate(Platform platform) : platform_(platform) {}

  // Returns the address, with its port. The scheduler must not run between this and Open.
  Result<std::string> Listen(std::string_view address);
  void Open(Handshake::Terms terms, OnAccept accept);

  // `done` may run before this returns.
  void Dial(std::string_view address, Introduction introduction, Handshake::Done done);

 private:
  void Admit(std::unique_ptr<Socket> socket);
  void NoteStranger(std::string_view address, std::string_view why);

  Platform platform_;
  Handshake::Terms terms_;
  OnAccept accept_;
  std::vector<std::unique_ptr<Listener>> listeners_;
  std::uint64_t last_handshake_ = 0;
  std::map<std::uint64_t, std::unique_ptr<Handshake>> accepting_;
  std::map<std::uint64_t, std::unique_ptr<Handshake>> dialing_;
  TimePoint quiet_until_ = TimePoint::min();
};

}  // namespace plait
