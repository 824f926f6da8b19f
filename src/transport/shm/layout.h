// What the two sides of a shared-memory link see of each other.
//
// Each side writes only its own outbox, and maps the other's read-only. A message takes the next
// cell of a ring. A payload too long for the cell is staged in a slot of the sender's arena or, if
// it lies in the sender's mapped heap, lent where it is.
//
// The exception is a few *shuttles*, slots that both sides may write. One belongs to whichever side
// has last received a message in it. Where payloads flow both ways, each is so written to lines
// that its sender has just read, and that it need not take back from the other core first.
#pragma once

#include <atomic>
#include <cstdint>

#include "transport/link.h"

namespace plait::shm {

inline constexpr std::uint32_t kCells = 64;  // One for each bit of Outbox::released.
inline constexpr int kSlotsPerLink = 8;
inline constexpr std::size_t kInlineBytes = 80;
inline constexpr std::uint32_t kShuttlesPerSide = 3;
inline constexpr std::size_t kShuttleBytes = 64 << 10;

// Bits of Cell::form. With none, the payload and then the key are in the cell.
inline constexpr std::uint32_t kInSlot = 1;  // The slot has the payload, unless lent, then the key.
inline constexpr std::uint32_t kLent = 2;
// With the payload, and no key. Their numbers begin with those in the sender's arena.
inline constexpr std::uint32_t kInShuttle = 4;

// A header with up to 16 bytes of payload fits the first cache line.
struct alignas(128) Cell {
  std::atomic<std::uint32_t> stamp;  // Publishes the cell: the message's number, from 1.
  std::uint32_t form;
  Header header;
  union {
    std::byte bytes[kInlineBytes];
    struct {
      std::uint64_t slot;  // Offset in the arena, or the shuttle's number.
      std::uint64_t loan;  // Offset in the heap.
    } at;
  };
};
static_assert(sizeof(Cell) == 128);

inline constexpr std::uint32_t kAsleep = 1;
inline constexpr std::uint32_t kWantsReleases = 2;
inline constexpr std::uint32_t kSleepCount = 4;

struct Outbox {
  Cell cells[kCells];
  // Non-zero once the loan in that cell was taken back. Set before the memory changes.
  alignas(128) std::atomic<std::uint32_t> revoked[kCells];
  // Bit i flips when the owner has finished reading cell i of its peer, and publishes that.
  alignas(128) std::atomic<std::uint64_t> released;
  // kAsleep, kWantsReleases and a count of sleeps, so that each sleep is rung for once. The sleeper
  // stores this and then looks for news; the peer stores news and then loads this; a full fence on
  // each side makes one of them see the other.
  alignas(128) std::atomic<std::uint32_t> sleep;
  std::uint64_t shuttles;  // Offset in the arena.
};

}  // namespace plait::shm
