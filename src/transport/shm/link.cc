#include "transport/shm/link.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/cores.h"
#include "base/fifo.h"
#include "tensor/mapped_heap.h"
#include "transport/parcel.h"
#include "transport/shm/shuttles.h"

namespace plait::shm {
namespace {

// Below this, waiting for a loan to come back costs more than the copy that it saves.
constexpr std::size_t kSmallestLoan = 8 << 10;
// From this size on, keeping the slots in use few is worth a look at the releases.
constexpr std::size_t kLargePayload = 16 << 10;
// How long a rank that is busy with other links lets this one stay blocked by what it holds.
constexpr int kPatience = 4096;

const std::atomic<std::uint32_t> kRevokedForGood{1};

constexpr std::uint64_t Bit(std::uint32_t cell) { return std::uint64_t{1} << cell; }

template <typename Visit>
void ForEachBit(std::uint64_t bits, Visit visit) {
  for (; bits != 0; bits &= bits - 1) visit(static_cast<std::uint32_t>(std::countr_zero(bits)));
}

class ShmLink final : public Link {
 public:
  explicit ShmLink(LinkParts parts)
      : outbox_(*parts.share.outbox),
        inbox_(*parts.peer_outbox),
        parts_(std::move(parts)),
        shuttles_(parts_.share.shuttles) {}

  std::string_view kind() const override { return "shm"; }

  bool Send(const Outgoing& outgoing) override {
    const Posted posted = queue_.empty() ? Post(outgoing) : Posted::kNoRoom;
    if (posted == Posted::kNoRoom && !outgoing.now_or_never) queue_.Push(outgoing);
    return posted == Posted::kCopied;
  }

  bool Backlogged() const override { return !queue_.empty(); }

  bool Poll(Receiver& receiver) override {
    bool moved = false;
    if (lent_ != 0 || !queue_.empty()) moved = PollSends();
    for (std::uint32_t i = 0; i < kCells && HasArrived(); ++i) {
      moved = true;
      WithMemory([&] {
        if (Message* message = Receive()) receiver.OnMessage(message);
      });
    }
    if (moved) {
      idle_polls_ = 0;
    } else if (held_ != 0 && ++idle_polls_ % kPatience == 0) {
      MakeRoom();
    } else if (hung_up_ && closed().ok()) {
      Close({Code::kUnavailable, "the other side closed the link"});
      moved = true;
    }
    return moved;
  }

  Next Peek() override {
    if (!HasArrived()) return {.needs_poll = !queue_.empty()};
    const std::uint32_t index = received_count_ % kCells;
    if ((inbox_.cells[index].form & kLent) != 0 || !Read(index, peeked_)) return {};
    return {&peeked_, false};
  }

  void Release(Message* message) override {
    if (message == &peeked_) return ReleaseCell(received_count_++ % kCells);
    std::unique_ptr<Parcel> parcel(static_cast<Parcel*>(message));
    if (parcel->cookie < kCells) ReleaseCell(parcel->cookie);
    pool_.Recycle(std::move(parcel));
  }

  void Flush() override {
    if (news_ == 0) return;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    const std::uint32_t sleep = inbox_.sleep.load(std::memory_order_relaxed);
    if ((sleep & std::exchange(news_, 0)) != 0 && std::exchange(rung_for_, sleep) != sleep) {
      parts_.peer_doorbell.Ring();
    }
  }

  void Withdraw(BufferOwner* owner) override {
    queue_.RemoveIf([&](const Outgoing& outgoing) {
      if (outgoing.owner == owner) owner->OnSent(outgoing.cookie);
      return outgoing.owner == owner;
    });
    ForEachBit(lent_, [&](std::uint32_t cell) {
      if (sent_[cell].lender != owner) return;
      outbox_.revoked[cell].store(1, std::memory_order_relaxed);
      std::atomic_thread_fence(std::memory_order_seq_cst);
      lent_ &= ~Bit(cell);
      owner->OnSent(sent_[cell].cookie);
    });
  }

  bool Arm(Watches watches) override {
    MakeRoom();
    Flush();
    watches[0] = {parts_.doorbell.fd(), POLLIN, 0};
    watches[1] = {parts_.socket->fd(), POLLIN, 0};
    const bool wants_releases = lent_ != 0 || !queue_.empty();
    sleeps_ += kSleepCount;
    outbox_.sleep.store(sleeps_ | kAsleep | (wants_releases ? kWantsReleases : 0),
                        std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return !hung_up_ && closed().ok() && !HasArrived() && (!wants_releases || NewlyReleased() == 0);
  }

  void Disarm(Watches watches) override {
    outbox_.sleep.store(0, std::memory_order_relaxed);
    if (watches[0].revents != 0) parts_.doorbell.Clear();
    if (watches[1].revents != 0) CheckPeer();
  }

  // The holders may be waiting for a message that is stuck behind their own.
  void MakeRoom() override {
    if ((held_ & Bit(received_count_ % kCells)) == 0 &&
        std::popcount(held_slots_) < kSlotsPerLink) {
      return;
    }
    ForEachBit(held_, [&](std::uint32_t index) {
      Parcel& parcel = *holders_[index];
      const auto keep = [&] {
        parcel.KeepKey(parcel.key);
        parcel.KeepPayload(parcel.payload);
      };
      if (!closed().ok() || !WithMemory(keep)) return;
      parcel.revoked = parcel.Intact() ? nullptr : &kRevokedForGood;
      parcel.cookie = kCells;
      ReleaseCell(index);
    });
  }

  void CheckPeer() override {
    char byte = 0;
    const iovec part = Part(&byte, 1);
    const Result<std::size_t> bytes = parts_.socket->Read({&part, 1});
    hung_up_ |= !bytes.ok() || *bytes > 0;
  }

  bool Draining() override { return false; }

 private:
  enum class Posted : std::uint8_t { kNoRoom, kCopied, kLent };

  struct Sent {
    Arena::Slot* slot = nullptr;
    BufferOwner* lender = nullptr;
    std::uint32_t cookie = 0;
  };

  Posted Post(const Outgoing& outgoing) {
    const std::size_t bytes = outgoing.header.payload_bytes;
    const std::size_t key_bytes = outgoing.header.key_bytes;
    std::optional<std::uint64_t> loan;
    if (outgoing.lend && bytes >= kSmallestLoan) {
      loan = MappedHeap::Get().Find(outgoing.payload, bytes);
    }
    const bool in_shuttle = !loan && outgoing.content == 0 && key_bytes == 0 &&
                            bytes > kInlineBytes && bytes <= kShuttleBytes && shuttles_.any_here();
    const bool in_slot = loan ? key_bytes > 0 : !in_shuttle && bytes + key_bytes > kInlineBytes;
    const std::uint32_t index = sent_count_ % kCells;
    const auto no_room = [&] {
      return (unreleased_ & Bit(index)) != 0 || (in_slot && slots_in_use_ == kSlotsPerLink);
    };
    if (no_room() || (in_slot && bytes >= kLargePayload)) {
      Reclaim(NewlyReleased() & ~lent_);  // Loans end in Poll, where callbacks may run.
      if (no_room()) return Posted::kNoRoom;
    }

    Cell& cell = outbox_.cells[index];
    if (in_slot) {
      if (!std::exchange(slots_added_, true)) parts_.arena->AddSlots(parts_.share);
      sent_[index].slot = parts_.arena->Stage(outgoing, loan.has_value());
      ++slots_in_use_;
      cell.at.slot = sent_[index].slot->offset;
    } else if (in_shuttle) {
      const std::uint32_t shuttle = shuttles_.Take();
      CachedCopy(shuttles_.At(shuttle), outgoing.payload, bytes);
      cell.at.slot = shuttle;
    } else if (!loan) {
      std::copy_n(outgoing.payload, bytes, cell.bytes);
      std::copy_n(outgoing.key, key_bytes, reinterpret_cast<char*>(cell.bytes + bytes));
    }
    if (loan) {
      cell.at.loan = *loan;
      if (outbox_.revoked[index].load(std::memory_order_relaxed) != 0) {
        outbox_.revoked[index].store(0, std::memory_order_relaxed);
      }
      sent_[index].lender = outgoing.owner;
      sent_[index].cookie = outgoing.cookie;
      lent_ |= Bit(index);
    }
    cell.form = (in_slot ? kInSlot : 0) | (loan ? kLent : 0) | (in_shuttle ? kInShuttle : 0);
    cell.header = outgoing.header;
    cell.stamp.store(++sent_count_, std::memory_order_release);
    // Until the peer looks for it, the next cell can be written without asking for its line first.
    PrefetchToWrite(&outbox_.cells[sent_count_ % kCells]);
    unreleased_ |= Bit(index);
    news_ |= kAsleep;
    return loan ? Posted::kLent : Posted::kCopied;
  }

  std::uint64_t NewlyReleased() const {
    return (inbox_.released.load(std::memory_order_acquire) ^ seen_released_) & unreleased_;
  }

  void Reclaim(std::uint64_t cells) {
    seen_released_ ^= cells;
    unreleased_ &= ~cells;
    ForEachBit(slots_in_use_ > 0 ? cells : 0, [&](std::uint32_t cell) {
      if (sent_[cell].slot == nullptr) return;
      parts_.arena->Unstage(std::exchange(sent_[cell].slot, nullptr));
      --slots_in_use_;
    });
  }

  bool PollSends() {
    const std::uint64_t released = NewlyReleased();
    Reclaim(released);
    const std::uint64_t returned = released & lent_;
    lent_ &= ~returned;
    ForEachBit(returned,
               [&](std::uint32_t cell) { sent_[cell].lender->OnSent(sent_[cell].cookie); });
    bool moved = returned != 0;
    while (!queue_.empty()) {
      const Posted posted = Post(queue_.front());
      if (posted == Posted::kNoRoom) break;
      const Outgoing outgoing = queue_.Pop();
      if (posted == Posted::kCopied) outgoing.owner->OnSent(outgoing.cookie);
      moved = true;
    }
    return moved;
  }

  bool HasArrived() const {
    return inbox_.cells[received_count_ % kCells].stamp.load(std::memory_order_acquire) ==
               received_count_ + 1 &&
           closed().ok();
  }

  // Closes the link, and returns false, if the cell makes no sense.
  bool Read(std::uint32_t index, Message& message) {
    const Cell& cell = inbox_.cells[index];
    const Header header = cell.header;
    const std::uint32_t form = cell.form;
    const bool lent = (form & kLent) != 0;
    const std::size_t copied = lent ? 0 : header.payload_bytes;
    const std::byte* body = cell.bytes;
    shuttle_of_[index] = Shuttles::kAll;
    if (form == kInShuttle) {
      const std::uint32_t shuttle = shuttles_.Find(cell.at.slot, parts_.peer_arena, inbox_);
      const bool fits = shuttle < Shuttles::kAll && copied + header.key_bytes <= kShuttleBytes;
      body = fits ? shuttles_.At(shuttle) : nullptr;
      shuttle_of_[index] = static_cast<std::uint8_t>(shuttle);
    } else if ((form & kInSlot) != 0) {
      body = parts_.peer_arena.At(cell.at.slot, copied + header.key_bytes);
    } else if (copied + header.key_bytes > kInlineBytes) {
      body = nullptr;
    }
    const std::byte* payload =
        lent ? parts_.peer_heap.At(cell.at.loan, header.payload_bytes) : body;
    if (body == nullptr || payload == nullptr || (held_ & Bit(index)) != 0) {
      // The first that is not good stands.
      Close(parts_.peer_arena.refusal());
      Close(parts_.peer_heap.refusal());
      Close({Code::kInternal, "a message lies outside the peer's memory"});
      return false;
    }
    message = {header,
               {reinterpret_cast<const char*>(body + copied), header.key_bytes},
               payload,
               lent ? &inbox_.revoked[index] : nullptr,
               this};
    return true;
  }

  Message* Receive() {
    const std::uint32_t index = received_count_ % kCells;
    std::unique_ptr<Parcel> taken = pool_.Take();
    if (!Read(index, *taken)) return nullptr;
    Parcel* parcel = taken.release();
    parcel->cookie = index;
    holders_[index] = parcel;
    held_ |= Bit(index);
    if ((inbox_.cells[index].form & kInSlot) != 0) held_slots_ |= Bit(index);
    ++received_count_;
    return parcel;
  }

  void ReleaseCell(std::uint32_t index) {
    if (shuttle_of_[index] < Shuttles::kAll) shuttles_.Keep(shuttle_of_[index]);
    held_ &= ~Bit(index);
    held_slots_ &= ~Bit(index);
    released_ ^= Bit(index);
    outbox_.released.store(released_, std::memory_order_release);
    news_ |= kWantsReleases;
  }

  Outbox& outbox_;
  const Outbox& inbox_;
  LinkParts parts_;
  Shuttles shuttles_;

  // Sending. The masks have a bit for each cell.
  std::uint32_t sent_count_ = 0;
  std::uint64_t unreleased_ = 0;
  std::uint64_t lent_ = 0;
  std::uint64_t seen_released_ = 0;
  int slots_in_use_ = 0;
  bool slots_added_ = false;
  Fifo<Outgoing> queue_;

  // Receiving. A parcel's cookie is its cell, or kCells once it has a copy of its own.
  std::uint32_t received_count_ = 0;
  std::uint64_t held_ = 0;
  std::uint64_t held_slots_ = 0;
  std::uint64_t released_ = 0;
  std::uint32_t idle_polls_ = 0;
  bool hung_up_ = false;
  ParcelPool pool_;
  Message peeked_;

  // Waking.
  std::uint32_t news_ = 0;  // The bits of the peer's sleep word that now call for a ring.
  std::uint32_t rung_for_ = 0;
  std::uint32_t sleeps_ = 0;

  std::array<Sent, kCells> sent_;
  std::array<Parcel*, kCells> holders_ = {};
  std::array<std::uint8_t, kCells> shuttle_of_ = {};  // Of each cell that has been read.
};

}  // namespace

std::unique_ptr<Link> MakeLink(LinkParts parts) {
  return std::make_unique<ShmLink>(std::move(parts));
}

}  // namespace plait::shm
