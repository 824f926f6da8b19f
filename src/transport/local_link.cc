#include "transport/local_link.h"

#include "base/fd.h"
#include "base/fifo.h"
#include "base/mutex.h"
#include "base/try.h"
#include "transport/parcel.h"

namespace plait {

struct LocalHub::Pair {
  struct End {
    explicit End(Doorbell bell) : doorbell(std::move(bell)) {}

    void Tell() {
      news.store(true, std::memory_order_relaxed);
      if (std::exchange(asleep, false)) doorbell.Ring();
    }

    const Doorbell doorbell;
    std::atomic<bool> news{false};  // Publishes nothing: it only says to take the lock.
    Fifo<std::unique_ptr<Parcel>> arrived;
    Fifo<std::pair<BufferOwner*, std::uint32_t>> returned;
    bool asleep = false;
    bool peer_gone = false;
  };

  Pair(Doorbell low, Doorbell high) : lower(std::move(low)), higher(std::move(high)) {}
  End& EndOf(int rank, int peer) { return rank < peer ? lower : higher; }

  void Abandon(End& other) {
    const MutexLock lock(mutex);
    other.peer_gone = true;
    other.Tell();
  }

  Mutex mutex;  // Also guards both ends, which the links know by reference.
  End lower;
  End higher;
  ParcelPool pool PLAIT_GUARDED_BY(mutex);
};

namespace {

class LocalLink final : public Link {
 public:
  LocalLink(std::shared_ptr<LocalHub::Pair> pair, int rank, int peer)
      : pair_(std::move(pair)), own_(pair_->EndOf(rank, peer)), other_(pair_->EndOf(peer, rank)) {}

  ~LocalLink() override { pair_->Abandon(other_); }

  std::string_view kind() const override { return "in-process"; }

  bool Send(const Outgoing& outgoing) override {
    constexpr std::size_t kSmallestLoan = 1024;
    const bool lend = outgoing.lend && outgoing.header.payload_bytes >= kSmallestLoan;
    MutexLock lock(pair_->mutex);
    std::unique_ptr<Parcel> parcel = pair_->pool.Take();
    lock.unlock();
    parcel->header = outgoing.header;
    parcel->KeepKey({outgoing.key, outgoing.header.key_bytes});
    parcel->lender = lend ? outgoing.owner : nullptr;
    parcel->cookie = outgoing.cookie;
    parcel->payload = outgoing.payload;
    if (!lend) parcel->KeepPayload(outgoing.payload);
    lock.lock();
    other_.arrived.Push(std::move(parcel));
    other_.Tell();
    return !lend;
  }

  bool Backlogged() const override { return false; }

  bool Poll(Receiver& receiver) override {
    if (!own_.news.load(std::memory_order_relaxed)) return false;
    bool peer_gone = false;
    {
      const MutexLock lock(pair_->mutex);
      own_.news.store(false, std::memory_order_relaxed);
      std::swap(own_.arrived, arrived_);
      std::swap(own_.returned, returned_);
      peer_gone = own_.peer_gone;
    }
    while (!returned_.empty()) {
      const auto [owner, cookie] = returned_.Pop();
      owner->OnSent(cookie);
    }
    while (!arrived_.empty()) {
      Parcel* parcel = arrived_.Pop().release();
      parcel->link = this;
      receiver.OnMessage(parcel);
    }
    if (peer_gone) Close({Code::kUnavailable, "the other side closed the link"});
    return true;
  }

  void Release(Message* message) override {
    std::unique_ptr<Parcel> parcel(static_cast<Parcel*>(message));
    const MutexLock lock(pair_->mutex);
    if (parcel->lender != nullptr) {
      other_.returned.Push({parcel->lender, parcel->cookie});
      other_.Tell();
    }
    pair_->pool.Recycle(std::move(parcel));
  }

  void Flush() override {}

  // A loan that the peer holds cannot be revoked: its owner could free it under the reader.
  void Withdraw(BufferOwner* owner) override {
    const MutexLock lock(pair_->mutex);
    other_.arrived.RemoveIf([&](const std::unique_ptr<Parcel>& parcel) {
      if (parcel->lender == owner) owner->OnSent(parcel->cookie);
      return parcel->lender == owner;
    });
  }

  bool Arm(Watches watches) override {
    watches[0] = {own_.doorbell.fd(), POLLIN, 0};
    const MutexLock lock(pair_->mutex);
    own_.asleep = true;
    return !own_.news.load(std::memory_order_relaxed);
  }

  void Disarm(Watches watches) override {
    if (watches[0].revents != 0) own_.doorbell.Clear();
    const MutexLock lock(pair_->mutex);
    own_.asleep = false;
  }

  void CheckPeer() override {}
  bool Draining() override { return false; }

 private:
  const std::shared_ptr<LocalHub::Pair> pair_;
  LocalHub::Pair::End& own_;
  LocalHub::Pair::End& other_;
  Fifo<std::unique_ptr<Parcel>> arrived_;
  Fifo<std::pair<BufferOwner*, std::uint32_t>> returned_;
};

}  // namespace

Result<std::unique_ptr<Link>> LocalHub::Take(int rank, int peer) {
  const MutexLock lock(mutex_);
  std::shared_ptr<Pair> pair;
  if (auto entry = untaken_.extract({rank, peer})) {
    pair = std::move(entry.mapped());
  } else {
    PLAIT_TRY(Doorbell low, may_sleep_ ? Doorbell::Create() : Doorbell(Fd()));
    PLAIT_TRY(Doorbell high, may_sleep_ ? Doorbell::Create() : Doorbell(Fd()));
    pair = std::make_shared<Pair>(std::move(low), std::move(high));
    if (left_.contains(peer)) {
      pair->Abandon(pair->EndOf(rank, peer));
    } else {
      untaken_.emplace(std::pair(peer, rank), pair);
    }
  }
  return std::unique_ptr<Link>(new LocalLink(std::move(pair), rank, peer));
}

void LocalHub::Leave(int rank) {
  const MutexLock lock(mutex_);
  left_.insert(rank);
  std::erase_if(untaken_, [&](const auto& entry) {
    const auto& [taker, peer] = entry.first;
    if (taker == rank) entry.second->Abandon(entry.second->EndOf(peer, taker));
    return taker == rank;
  });
}

}  // namespace plait
