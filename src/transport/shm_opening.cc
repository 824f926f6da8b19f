#include "transport/shm_opening.h"

#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <vector>

#include "tensor/mapped_heap.h"

namespace plait::shm {
namespace {

// An offer in the form of sendmsg and recvmsg.
struct Offer {
  static constexpr std::size_t kFds = 3;

  Offer() = default;
  Offer(const Offer&) = delete;
  Offer& operator=(const Offer&) = delete;

  std::uint64_t outbox_offset = 0;
  iovec part = Part(&outbox_offset, sizeof outbox_offset);
  alignas(cmsghdr) char control[CMSG_SPACE(kFds * sizeof(int))] = {};
  msghdr message = {
      .msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

Status SendOffer(int socket, std::uint64_t outbox_offset, const std::array<int, Offer::kFds>& fds) {
  Offer offer;
  offer.outbox_offset = outbox_offset;
  cmsghdr* rights = CMSG_FIRSTHDR(&offer.message);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof fds);
  std::memcpy(CMSG_DATA(rights), fds.data(), sizeof fds);
  if (sendmsg(socket, &offer.message, MSG_NOSIGNAL) < 0) {
    return SystemError("cannot offer shared memory");
  }
  return {};
}

std::vector<Fd> TakeDescriptors(Offer& offer) {
  std::vector<Fd> fds;
  const cmsghdr* rights = CMSG_FIRSTHDR(&offer.message);
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) return fds;
  for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= rights->cmsg_len; at += sizeof(int)) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(rights) + at, sizeof number);
    fds.push_back(Fd::Adopt(number));
  }
  return fds;
}

}  // namespace

Result<std::unique_ptr<Opening>> Opening::Start(std::shared_ptr<Arena> arena,
                                                std::unique_ptr<Socket> socket, Done done) {
  const Result<int> heap = MappedHeap::Get().fd();
  if (!heap.ok()) return heap.status();
  Result<Doorbell> doorbell = Doorbell::Create();
  if (!doorbell.ok()) return doorbell.status();
  const Result<Arena::Share> share = arena->Grow();
  if (!share.ok()) return share.status();
  PLAIT_RETURN_IF_ERROR(
      SendOffer(socket->fd(), share->offset, {arena->fd(), *heap, doorbell->fd()}));
  return std::unique_ptr<Opening>(new Opening(std::move(arena), std::move(socket), *share,
                                              *std::move(doorbell), std::move(done)));
}

Opening::Opening(std::shared_ptr<Arena> arena, std::unique_ptr<Socket> socket, Arena::Share share,
                 Doorbell doorbell, Done done)
    : arena_(std::move(arena)),
      socket_(std::move(socket)),
      share_(share),
      doorbell_(std::move(doorbell)),
      done_(std::move(done)) {
  socket_->Watch(false, [this] {
    if (auto link = TakeOffer()) std::exchange(done_, nullptr)(*std::move(link));
  });
}

std::optional<Result<std::unique_ptr<Link>>> Opening::TakeOffer() {
  Offer offer;
  const ssize_t bytes = recvmsg(socket_->fd(), &offer.message, MSG_CMSG_CLOEXEC);
  if (bytes < 0 && errno == EAGAIN) return std::nullopt;
  socket_->Unwatch();
  if (bytes <= 0) return Status(Code::kUnavailable, "the other side closed the connection");
  std::vector<Fd> fds = TakeDescriptors(offer);
  if ((offer.message.msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;
    return SystemError("cannot take the peer's shared memory");
  }
  Status malformed(Code::kInternal, "the peer's shared memory is malformed or cannot be mapped");
  if (bytes != sizeof offer.outbox_offset || fds.size() != Offer::kFds) return malformed;

  Result<SharedFileView> arena = SharedFileView::Open(std::move(fds[0]));
  if (!arena.ok()) return arena.status();
  Result<SharedFileView> heap = SharedFileView::Open(std::move(fds[1]));
  if (!heap.ok()) return heap.status();
  const std::byte* outbox = arena->At(offer.outbox_offset, sizeof(Outbox));
  if (outbox == nullptr || offer.outbox_offset % alignof(Outbox) != 0) return malformed;
  return MakeLink({std::move(socket_), std::move(arena_), share_, std::move(doorbell_),
                   *std::move(arena), *std::move(heap), reinterpret_cast<const Outbox*>(outbox),
                   Doorbell(std::move(fds[2]))});
}

}  // namespace plait::shm
