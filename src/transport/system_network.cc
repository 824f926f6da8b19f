#include "transport/system_network.h"

#include <fmt/core.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>

#include "base/log.h"
#include "transport/socket_address.h"

namespace plait {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

void Enable(const Fd& fd, int level, int option) {
  const int on = 1;
  setsockopt(fd.get(), level, option, &on, sizeof on);
}

// Firewalls forget a connection that carries nothing. The system is all but told never to give up
// on one: that verdict belongs to PLAIT_PEER_TIMEOUT.
void KeepAlive(const Fd& fd) {
  constexpr int kSeconds = 5;
  constexpr int kMostProbes = 127;
  Enable(fd, SOL_SOCKET, SO_KEEPALIVE);
  for (const int option : {TCP_KEEPIDLE, TCP_KEEPINTVL})
    setsockopt(fd.get(), IPPROTO_TCP, option, &kSeconds, sizeof kSeconds);
  setsockopt(fd.get(), IPPROTO_TCP, TCP_KEEPCNT, &kMostProbes, sizeof kMostProbes);
}

Status ConnectionError() {
  const bool hung_up = errno == ECONNREFUSED || errno == ECONNRESET || errno == EPIPE;
  const Status error = SystemError("the connection failed");
  return hung_up ? Status(Code::kPeerFailed, std::string(error.message())) : error;
}

Result<Fd> OpenSocket(const SocketAddress& address) {
  return Fd::Open("cannot create a socket",
                  [&] { return socket(address.family(), SOCK_STREAM | kSocketFlags, 0); });
}

// TCP connects a socket to itself if it is given the free port that it dials on its own host.
bool LeadsToItself(const Fd& fd, const SocketAddress& remote) {
  SocketAddress own;
  return remote.family() != AF_UNIX && getsockname(fd.get(), own.raw(), &own.size) == 0 &&
         own.port() == remote.port() && own.host() == remote.host();
}

class SystemSocket final : public Socket {
 public:
  static Result<std::unique_ptr<Socket>> Create(EventLoop& loop, Fd fd,
                                                const SocketAddress& remote) {
    if (remote.family() == AF_UNIX) {
      ucred peer = {};
      socklen_t size = sizeof peer;
      if (getsockopt(fd.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 ||
          peer.uid != geteuid()) {
        return Status(Code::kUnavailable,
                      fmt::format("process {} belongs to another user", peer.pid));
      }
    } else {
      Enable(fd, IPPROTO_TCP, TCP_NODELAY);
      KeepAlive(fd);
      // Loopback has no congestion, and the pacing of BBR only costs time there.
      constexpr std::string_view kUnpaced = "reno";
      if (remote.loopback()) {
        setsockopt(fd.get(), IPPROTO_TCP, TCP_CONGESTION, kUnpaced.data(), kUnpaced.size());
      }
    }
    return std::unique_ptr<Socket>(new SystemSocket(loop, std::move(fd), remote));
  }

  ~SystemSocket() override { Unwatch(); }

  Result<std::size_t> Read(std::span<const iovec> parts) override {
    msghdr message = Describe(parts);
    const ssize_t bytes = parts.size() == 1 ? recv(fd(), parts[0].iov_base, parts[0].iov_len, 0)
                                            : recvmsg(fd(), &message, 0);
    if (bytes == 0) return Status(Code::kPeerFailed, "the other side closed the connection");
    return Outcome(bytes);
  }

  Result<std::size_t> Write(std::span<const iovec> parts) override {
    const msghdr message = Describe(parts);
    return Outcome(parts.size() == 1 ? send(fd(), parts[0].iov_base, parts[0].iov_len, MSG_NOSIGNAL)
                                     : sendmsg(fd(), &message, MSG_NOSIGNAL));
  }

  void Watch(bool writable, std::function<void()> ready) override {
    watched_ = true;
    loop_.Watch(fd(), writable, std::move(ready));
  }

  void Unwatch() override {
    if (std::exchange(watched_, false)) loop_.Unwatch(fd());
  }

  std::size_t Unconfirmed() const override {
    int bytes = 0;
    if (remote_.family() != AF_UNIX) ioctl(fd(), SIOCOUTQ, &bytes);
    return static_cast<std::size_t>(bytes);
  }

  std::optional<std::uint64_t> Unanswered() const override {
    tcp_info info = {};
    socklen_t size = sizeof info;
    getsockopt(fd(), IPPROTO_TCP, TCP_INFO, &info, &size);
    // Probes are far apart, and one may simply have been lost.
    if (info.tcpi_retransmits == 0 && info.tcpi_probes < 2) return std::nullopt;
    return info.tcpi_bytes_acked;
  }

  std::string remote() const override { return remote_.ToString(); }
  int fd() const override { return fd_.get(); }

 private:
  SystemSocket(EventLoop& loop, Fd fd, const SocketAddress& remote)
      : loop_(loop), fd_(std::move(fd)), remote_(remote) {}

  static msghdr Describe(std::span<const iovec> parts) {
    return {.msg_iov = const_cast<iovec*>(parts.data()), .msg_iovlen = parts.size()};
  }

  static Result<std::size_t> Outcome(ssize_t bytes) {
    if (bytes >= 0) return static_cast<std::size_t>(bytes);
    if (errno == EAGAIN || errno == EINTR) return std::size_t{0};
    return ConnectionError();
  }

  EventLoop& loop_;
  Fd fd_;
  SocketAddress remote_;
  bool watched_ = false;
};

class SystemListener final : public Listener {
 public:
  SystemListener(EventLoop& loop, Fd fd) : loop_(loop), fd_(std::move(fd)), pause_(loop) {}
  ~SystemListener() override { loop_.Unwatch(fd_.get()); }

  std::string address() const override {
    SocketAddress own;
    getsockname(fd_.get(), own.raw(), &own.size);
    return own.ToString();
  }

  void Accept(OnAccept accept) override {
    accept_ = std::move(accept);
    Resume();
  }

 private:
  void Resume() {
    loop_.Watch(fd_.get(), false, [this] { TakeCaller(); });
  }

  void TakeCaller() {
    SocketAddress remote;
    Result<Fd> fd = Fd::Open("cannot accept a connection", [&] {
      return accept4(fd_.get(), remote.raw(), &remote.size, kSocketFlags);
    });
    if (fd.ok()) {
      Result<std::unique_ptr<Socket>> socket = SystemSocket::Create(loop_, *std::move(fd), remote);
      if (socket.ok()) accept_(*std::move(socket));
    } else if (fd.status().code() == Code::kResourceExhausted) {
      // The connection stays pending, and would wake the loop without end.
      Log(LogLevel::kWarning, "{}", fd.status().message());
      loop_.Unwatch(fd_.get());
      pause_.Start(std::chrono::seconds(1), [this] { Resume(); });
      if (on_exhaustion) on_exhaustion(fd.status());
    }
  }

  EventLoop& loop_;
  Fd fd_;
  OnAccept accept_;
  Timer pause_;
};

}  // namespace

Result<std::unique_ptr<Listener>> SystemNetwork::Listen(std::string_view address) {
  const Result<SocketAddress> own = SocketAddress::Parse(address);
  if (!own.ok()) return own.status();
  Result<Fd> fd = OpenSocket(*own);
  if (!fd.ok()) return fd.status();
  Enable(*fd, SOL_SOCKET, SO_REUSEADDR);
  const int off = 0;  // "::" then stands for all addresses of both families.
  if (own->family() == AF_INET6) setsockopt(fd->get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  if (bind(fd->get(), own->raw(), own->size) != 0 || listen(fd->get(), SOMAXCONN) != 0) {
    return SystemError(fmt::format("cannot listen at {}", address));
  }
  return std::unique_ptr<Listener>(new SystemListener(loop_, *std::move(fd)));
}

Result<std::unique_ptr<Socket>> SystemNetwork::Connect(std::string_view address) {
  const Result<SocketAddress> remote = SocketAddress::Parse(address);
  if (!remote.ok()) return remote.status();
  Result<Fd> fd = OpenSocket(*remote);
  if (!fd.ok()) return fd.status();
  // The port that it is given may be one at which a late peer is about to listen.
  Enable(*fd, SOL_SOCKET, SO_REUSEADDR);
  if (connect(fd->get(), remote->raw(), remote->size) != 0 && errno != EINPROGRESS) {
    return ConnectionError();
  }
  if (LeadsToItself(*fd, *remote)) {
    const linger reset = {.l_onoff = 1, .l_linger = 0};  // So that the port is free at once.
    setsockopt(fd->get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
    errno = ECONNREFUSED;
    return ConnectionError();
  }
  return SystemSocket::Create(loop_, *std::move(fd), *remote);
}

}  // namespace plait
