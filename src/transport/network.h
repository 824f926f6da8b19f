// Non-blocking byte streams as interfaces, so that a simulator can supply its own.
#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "plait/status.h"

namespace plait {

// For one thread at a time.
class ByteStream {
 public:
  virtual ~ByteStream() = default;

  // Both return 0 where they would block. The error is kPeerFailed if the other side's system has
  // closed or refused the connection, which a failure of the network between them cannot cause.
  // After a write that took only a part, the next must go on with the same bytes.
  virtual Result<std::size_t> Read(std::span<const iovec> parts) = 0;
  virtual Result<std::size_t> Write(std::span<const iovec> parts) = 0;

  // Fills in what to pass to poll(2) to sleep until a Read, or if asked a Write, would not return
  // 0. Returns false if it must not sleep.
  virtual bool Arm(bool writable, pollfd& watch) = 0;
  // Bytes that were written and that the peer's system has not yet confirmed.
  virtual std::size_t Unconfirmed() const = 0;
};

// Made on a scheduler. Once unwatched, it may be used and destroyed on any one thread.
class Socket : public ByteStream {
 public:
  // Has the scheduler call `ready` while a Read, or if asked a Write, would not return 0.
  virtual void Watch(bool writable, std::function<void()> ready) = 0;
  virtual void Unwatch() = 0;

  bool Arm(bool writable, pollfd& watch) override {
    watch = {fd(), static_cast<short>(POLLIN | (writable ? POLLOUT : 0)), 0};
    return true;
  }
  virtual std::string remote() const = 0;
  virtual int fd() const = 0;
  // While the system repeats what the other side has not answered: how many bytes that side has
  // confirmed in all. Any thread may ask.
  virtual std::optional<std::uint64_t> Unanswered() const { return std::nullopt; }
};

using OnAccept = std::function<void(std::unique_ptr<Socket>)>;

// Made on any thread, and then lives on the scheduler.
class Listener {
 public:
  virtual ~Listener() = default;
  virtual std::string address() const = 0;
  // Callers wait until this.
  virtual void Accept(OnAccept accept) = 0;

  // Hears, about once a second, that a caller waits because this process has run out of something.
  std::function<void(const Status&)> on_exhaustion;
};

// Addresses read "unix:NAME", in the abstract namespace, or "tcp:HOST:PORT".
class Network {
 public:
  virtual ~Network() = default;
  // Port 0 picks a free one.
  virtual Result<std::unique_ptr<Listener>> Listen(std::string_view address) = 0;
  // Returns before the connection stands. A later failure shows in Read or Write.
  virtual Result<std::unique_ptr<Socket>> Connect(std::string_view address) = 0;
};

inline iovec Part(const void* data, std::size_t bytes) { return {const_cast<void*>(data), bytes}; }

}  // namespace plait
