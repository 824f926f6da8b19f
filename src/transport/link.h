// A link carries messages between two ranks, in order and without ever blocking.
//
// One thread at a time uses a link. Callbacks run inside Poll and Withdraw, and may call nothing on
// the link but Release.
#pragma once

#include <poll.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <new>
#include <span>
#include <string_view>

#include "base/out_of_memory.h"

namespace plait {

class Team;

inline constexpr std::size_t kLongestPayload = 512 << 10;
inline constexpr std::size_t kLongestKey = 1024;

// Links read the two sizes, and carry the rest unchanged.
struct Header {
  std::uint64_t group = 0;
  std::uint32_t payload_bytes = 0;
  std::uint16_t key_bytes = 0;
  std::uint8_t type : 4 = 0;
  std::uint8_t flags : 4 = 0;
  std::uint8_t cpu = 0;  // Where the sender was running, modulo 256.
  std::array<std::uint64_t, 3> words = {};
};
static_assert(sizeof(Header) == 40);

// The owner of memory that a link is reading or filling.
class BufferOwner {
 public:
  // The link no longer needs the memory of the send with this cookie.
  virtual void OnSent(std::uint32_t cookie) = 0;

 protected:
  ~BufferOwner() = default;
};

struct Outgoing {
  Header header;
  const char* key = nullptr;
  const std::byte* payload = nullptr;
  BufferOwner* owner = nullptr;
  std::uint32_t cookie = 0;
  // Lets the peer read the payload where it is. The send then lasts until the peer has released it.
  bool lend = false;
  // Unless the link can take a copy at once, Send returns false and does nothing.
  bool now_or_never = false;
  // Sends with the same non-zero number have the same key and payload, and may share one copy.
  // Leave it 0 for a payload that has one receiver.
  std::uint64_t content = 0;
  Team* team = nullptr;  // It may help to copy the payload.
};

class Link;

// A received message. It belongs to its link, and is valid until released.
struct Message {
  // Whether what was read from the payload before this call can be trusted. It cannot if the sender
  // took a loan back, after which it may have changed the memory.
  bool Intact() const {
    if (revoked == nullptr) return true;
    std::atomic_thread_fence(std::memory_order_acquire);
    return revoked->load(std::memory_order_relaxed) == 0;
  }

  Header header;
  std::string_view key;
  // Aligned to 8 bytes unless lent. Poll and Arm may move it and the key, so keep no copy.
  const std::byte* payload = nullptr;
  const std::atomic<std::uint32_t>* revoked = nullptr;
  Link* link = nullptr;
};

class Receiver {
 public:
  struct Place {
    std::byte* data = nullptr;
    BufferOwner* owner = nullptr;
  };

  virtual void OnMessage(Message* message) = 0;
  // Where a payload will end up, if that is known. A link that has to copy it anyway puts it there.
  virtual Place PlaceFor(const Header& header, std::string_view key) = 0;

 protected:
  ~Receiver() = default;
};

class Link {
 public:
  using Watches = std::span<pollfd, 2>;

  // Every message must have been released.
  virtual ~Link() = default;

  virtual std::string_view kind() const = 0;

  // Returns true if the link is done with the memory. Otherwise the owner gets OnSent later, or
  // never if the link closes first. Sends that are not loans finish in order.
  virtual bool Send(const Outgoing& outgoing) = 0;

  // Whether a send would now wait for room, and so might miss a copy that other links share.
  virtual bool Backlogged() const = 0;

  // Moves a bounded amount in both directions, and returns whether anything moved. Messages that
  // are held for long never stop later ones from arriving.
  virtual bool Poll(Receiver& receiver) = 0;

  // A look at the next message, which is cheaper than Poll. The message stays in the link unless it
  // is released before the next Poll or Peek.
  struct Next {
    Message* message = nullptr;
    bool needs_poll = true;  // Whether there may be one that cannot be shown.
  };
  virtual Next Peek() { return {}; }

  // Messages may be released in any order.
  virtual void Release(Message* message) = 0;

  // Wakes the peer if it sleeps and has news. Call it after a batch of Send, Poll and Release.
  virtual void Flush() = 0;

  // Gives up the owner's sends, and stops writing to its places. Each unfinished send gets its
  // OnSent, at once unless a peer in this process is holding the loan. The peer sees a withdrawn
  // message whole, not at all, or as not Intact.
  virtual void Withdraw(BufferOwner* owner) = 0;

  // Fills in what to pass to poll(2) to sleep until there is news, or returns false if there is
  // already. Either way Disarm must follow, with the results.
  virtual bool Arm(Watches watches) = 0;
  virtual void Disarm(Watches watches) = 0;

  // Copies messages that are held, if they leave the peer no room. Poll does so only after a while.
  virtual void MakeRoom() {}

  // Looks for the peer's end having closed, which Poll alone need not notice.
  virtual void CheckPeer() = 0;

  // Whether destroying the link now could lose a send that has finished.
  virtual bool Draining() = 0;

  // Why the link has closed. Set only after all that the peer sent has been delivered, or if this
  // side has no memory for that.
  const Status& closed() const { return closed_; }

 protected:
  void Close(Status why) {
    if (closed_.ok()) closed_ = std::move(why);
  }
  // Runs `work`. If that runs out of memory, closes the link and returns false.
  template <typename Work>
  bool WithMemory(Work work) {
    try {
      work();
      return true;
    } catch (const std::bad_alloc&) {
      Close(OutOfMemory("the messages on it"));
      return false;
    }
  }

 private:
  Status closed_;
};

}  // namespace plait
