// The real network: TCP and Unix sockets on an event loop.
#pragma once

#include "base/event_loop.h"
#include "transport/network.h"

namespace plait {

// Unix sockets reach only processes of the same user.
class SystemNetwork final : public Network {
 public:
  explicit SystemNetwork(EventLoop& loop) : loop_(loop) {}

  Result<std::unique_ptr<Listener>> Listen(std::string_view address) override;
  Result<std::unique_ptr<Socket>> Connect(std::string_view address) override;

 private:
  EventLoop& loop_;
};

}  // namespace plait
