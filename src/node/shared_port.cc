#include "node/shared_port.h"

#include <sys/socket.h>

#include <cerrno>

#include "base/try.h"
#include "node/handshake.h"

namespace plait {

Result<std::string> SharedPort::Listen(Network& network, std::string_view address) {
  PLAIT_TRY(listener_, network.Listen(address));
  scheduler_.Post([this] { listener_->Accept(std::bind_front(&SharedPort::Admit, this)); });
  return listener_->address();
}

// Connections that say nothing must not use up the descriptors.
void SharedPort::Admit(std::unique_ptr<Socket> socket) {
  constexpr std::size_t kMostSilent = 256;
  constexpr Duration kPatience = std::chrono::seconds(120);
  if (silent_.size() == kMostSilent) silent_.erase(silent_.begin());
  const std::uint64_t number = ++last_caller_;
  Caller& caller = silent_.try_emplace(number, scheduler_).first->second;
  caller.socket = std::move(socket);
  caller.socket->Watch(false, [this, number] { Sort(number); });
  caller.patience.Start(kPatience, [this, number] { silent_.erase(number); });
  Sort(number);
}

void SharedPort::Sort(std::uint64_t number) {
  char first = 0;
  const ssize_t bytes = recv(silent_.at(number).socket->fd(), &first, 1, MSG_PEEK);
  if (bytes < 0 && errno == EAGAIN) return;
  std::unique_ptr<Socket> socket = std::move(silent_.extract(number).mapped().socket);
  socket->Unwatch();
  if (bytes == 1) (first == kHandshakeMagic[0] ? on_link_ : on_other_)(std::move(socket));
}

}  // namespace plait
