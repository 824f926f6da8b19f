// A simulated job whose rank 0 has calls of every kind in flight, and whose rank 1 sends anything.
#pragma once

#include <array>
#include <string_view>

#include "node/connector.h"
#include "sim/runtime.h"

namespace plait::sim {

class Intruder {
 public:
  Intruder();
  ~Intruder();

  // Without a purpose there is no handshake, and the bytes take its place.
  void Connect(std::optional<Purpose> purpose);
  // Answers rank 0's dials with `bytes`, after a handshake or in its place.
  void Answer(Purpose purpose, bool shakes_hands, std::string bytes);
  void Send(std::string_view bytes);
  void StartCalls();
  void StartShrinking();
  // Runs until rank 0 has ended all its calls, as it must whatever it was sent.
  void Finish();

 private:
  void Pump(std::size_t index);

  World world_{1};
  std::vector<std::vector<int>> buffers_;
  int unfinished_ = 0;
  Runtime victim_;
  Runtime heir_;
  Host host_;
  Connector connector_;
  std::unique_ptr<Listener> listener_;
  std::vector<std::pair<std::unique_ptr<Socket>, std::string>> sockets_;  // With what is unsent.
};

inline std::string_view TextOf(const std::uint8_t* data, std::size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

}  // namespace plait::sim
