// One TCP port for Plait's links and for another protocol, told apart by a caller's first byte.
#pragma once

#include <map>
#include <memory>

#include "base/clock.h"
#include "transport/network.h"

namespace plait {

// Lives on the network's scheduler. Both callbacks get a connection of which nothing has been read.
class SharedPort {
 public:
  SharedPort(Scheduler& scheduler, OnAccept on_link, OnAccept on_other)
      : scheduler_(scheduler), on_link_(std::move(on_link)), on_other_(std::move(on_other)) {}

  // From another thread, once. Returns the address, with its port.
  Result<std::string> Listen(Network& network, std::string_view address);

 private:
  struct Caller {
    explicit Caller(Scheduler& scheduler) : patience(scheduler) {}
    std::unique_ptr<Socket> socket;
    Timer patience;
  };

  void Admit(std::unique_ptr<Socket> socket);
  void Sort(std::uint64_t number);

  Scheduler& scheduler_;
  const OnAccept on_link_;
  const OnAccept on_other_;
  std::unique_ptr<Listener> listener_;
  std::map<std::uint64_t, Caller> silent_;  // Oldest first.
  std::uint64_t last_caller_ = 0;
};

}  // namespace plait
