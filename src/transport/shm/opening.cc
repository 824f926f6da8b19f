#include "transport/shm/opening.h"

#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <vector>

#include "base/try.h"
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

// Returns false, with errno set, if it fails.
bool Send(int socket, std::uint64_t outbox_offset, const std::array<int, Offer::kFds>& fds) {
  Offer offer;
  offer.outbox_offset = outbox_offset;
  cmsghdr* rights = CMSG_FIRSTHDR(&offer.message);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof fds);
  std::memcpy(CMSG_DATA(rights), fds.data(), sizeof fds);
  return sendmsg(socket, &offer.message, MSG_NOSIGNAL) >= 0;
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

Result<std::unique_ptr<Opening>> Opening::Start(Scheduler& scheduler, std::shared_ptr<Arena> arena,
                                                std::unique_ptr<Socket> socket, Done done) {
  PLAIT_TRY(Doorbell doorbell, Doorbell::Create());
  PLAIT_TRY(const Arena::Share share, arena->Grow());
  std::unique_ptr<Opening> opening(new Opening(scheduler, std::move(arena), std::move(socket),
                                               share, std::move(doorbell), std::move(done)));
  PLAIT_RETURN_IF_ERROR(opening->SendOffer());
  return opening;
}

Opening::Opening(Scheduler& scheduler, std::shared_ptr<Arena> arena, std::unique_ptr<Socket> socket,
                 Arena::Share share, Doorbell doorbell, Done done)
    : arena_(std::move(arena)),
      socket_(std::move(socket)),
      share_(share),
      doorbell_(std::move(doorbell)),
      done_(std::move(done)),
      retry_(scheduler) {
  socket_->Watch(false, [this] { After(TakeOffer()); });
}

// The system lets all of a user's processes together have only as many descriptors on their way as
// one may have open. There is room again once other ranks have taken their offers.
Status Opening::SendOffer() {
  constexpr Duration kPause = std::chrono::milliseconds(10);
  constexpr Duration kLongestWait = std::chrono::seconds(20);
  PLAIT_TRY(const int heap, MappedHeap::Get().fd());
  offered_ = Send(socket_->fd(), share_.offset, {arena_->fd(), heap, doorbell_.fd()});
  if (offered_) return {};
  if (errno != ETOOMANYREFS) return SystemError("cannot offer shared memory");
  put_off_ += kPause;
  if (put_off_ > kLongestWait) {
    return {Code::kResourceExhausted,
            "cannot offer shared memory: this user has too many descriptors on their way between "
            "processes (raise the descriptor limit with `ulimit -n`)"};
  }
  retry_.Start(kPause, [this] { After(SendOffer()); });
  return {};
}

Status Opening::TakeOffer() {
  Offer offer;
  const ssize_t bytes = recvmsg(socket_->fd(), &offer.message, MSG_CMSG_CLOEXEC);
  if (bytes < 0 && errno == EAGAIN) return {};
  socket_->Unwatch();
  if (bytes <= 0) return {Code::kUnavailable, "the other side closed the connection"};
  std::vector<Fd> fds = TakeDescriptors(offer);
  if ((offer.message.msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;
    return SystemError("cannot take the peer's shared memory");
  }
  Status malformed(Code::kInternal, "the peer's shared memory is malformed");
  if (bytes != sizeof offer.outbox_offset || fds.size() != Offer::kFds) return malformed;

  PLAIT_TRY(SharedFileView arena, SharedFileView::Open(std::move(fds[0])));
  PLAIT_TRY(SharedFileView heap, SharedFileView::Open(std::move(fds[1])));
  const std::byte* outbox = arena.At(offer.outbox_offset, sizeof(Outbox));
  PLAIT_RETURN_IF_ERROR(arena.refusal());
  if (outbox == nullptr || offer.outbox_offset % alignof(Outbox) != 0) return malformed;
  peer_.emplace(std::move(arena), std::move(heap), reinterpret_cast<const Outbox*>(outbox),
                Doorbell(std::move(fds[2])));
  return {};
}

void Opening::After(const Status& step) {
  if (step.ok() && (!offered_ || !peer_)) return;
  socket_->Unwatch();
  retry_.Stop();
  const Done done = std::exchange(done_, nullptr);
  if (!step.ok()) return done(step);
  done(MakeLink({std::move(socket_), std::move(arena_), share_, std::move(doorbell_),
                 std::move(peer_->arena), std::move(peer_->heap), peer_->outbox,
                 std::move(peer_->doorbell)}));
}

}  // namespace plait::shm
