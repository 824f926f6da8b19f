// One rank's shared memory for all its links: their outboxes, and the slots in which payloads are
// staged. Sharing the slots lets one copy serve every peer that gets the same payload.
//
// Pages exist once they are touched, and the few slots freed last are used in turn, so the memory
// in use follows the traffic. The very last is slow to write, since its reader still has its lines.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "tensor/shared_file.h"
#include "transport/shm/adaptive_copy.h"
#include "transport/shm/layout.h"

namespace plait::shm {

class Arena {
 public:
  struct Slot {
    std::byte* data;
    std::uint64_t offset;
    int users = 0;
  };

  // The memory that one more link brings.
  struct Share {
    Outbox* outbox;
    std::uint64_t offset;
    std::vector<Slot>* slots;
    std::byte* shuttles;
  };

  static Result<std::shared_ptr<Arena>> Create();
  explicit Arena(SharedFile file) : file_(std::move(file)) {}

  int fd() const { return file_.fd(); }

  // For the thread that opens links. The share lasts as long as the arena.
  Result<Share> Grow();

  // The rest is for the thread that uses the links. Each link adds its slots before its first
  // Stage, and has at most that many in use, so there is always a free one.
  void AddSlots(const Share& share);
  // Copies the payload, unless it is lent, and the key.
  Slot* Stage(const Outgoing& outgoing, bool lent);
  void Unstage(Slot* slot);

 private:
  SharedFile file_;
  std::deque<std::pair<Mapping, std::vector<Slot>>> shares_;

  AdaptiveCopy copier_;
  std::vector<Slot*> free_;
  Slot* last_staged_ = nullptr;
  std::uint64_t last_content_ = 0;
};

}  // namespace plait::shm
