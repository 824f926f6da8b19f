#include "transport/shm/arena.h"

#include <algorithm>

namespace plait::shm {

static_assert(kLongestPayload + kLongestKey <= SharedFileView::kLongestRange);

Result<std::shared_ptr<Arena>> Arena::Create() {
  Result<SharedFile> file = SharedFile::Create("plait-links");
  if (!file.ok()) return file.status();
  return std::make_shared<Arena>(*std::move(file));
}

Result<Arena::Share> Arena::Grow() {
  const std::size_t outbox_bytes = SharedFile::RoundToPages(sizeof(Outbox));
  const std::size_t slot_bytes = SharedFile::RoundToPages(kLongestPayload + kLongestKey);
  const std::size_t slots_at = outbox_bytes + kShuttlesPerSide * kShuttleBytes;
  const std::uint64_t offset = file_.size();
  Result<Mapping> mapping = file_.Map(offset, slots_at + kSlotsPerLink * slot_bytes);
  if (!mapping.ok()) return mapping.status();
  auto& [memory, slots] = shares_.emplace_back(*std::move(mapping), std::vector<Slot>());
  for (std::size_t at = slots_at; at < memory.size(); at += slot_bytes) {
    slots.push_back({memory.data() + at, offset + at});
  }
  auto* outbox = new (memory.data()) Outbox();
  outbox->shuttles = offset + outbox_bytes;
  return Share{outbox, offset, &slots, memory.data() + outbox_bytes};
}

void Arena::AddSlots(const Share& share) {
  for (Slot& slot : *share.slots) free_.insert(free_.begin(), &slot);
}

Arena::Slot* Arena::Stage(const Outgoing& outgoing, bool lent) {
  const std::uint64_t content = lent ? 0 : outgoing.content;
  if (content == 0 || content != last_content_) {
    const auto slot = free_.end() - std::min<std::ptrdiff_t>(std::ssize(free_), kSlotsPerLink);
    last_staged_ = *slot;
    last_content_ = content;
    free_.erase(slot);
    const std::size_t bytes = lent ? 0 : outgoing.header.payload_bytes;
    copier_.Copy(last_staged_->data, outgoing.payload, bytes, outgoing.team);
    std::copy_n(outgoing.key, outgoing.header.key_bytes,
                reinterpret_cast<char*>(last_staged_->data + bytes));
  } else if (last_staged_->users == 0) {
    std::erase(free_, last_staged_);
  }
  ++last_staged_->users;
  return last_staged_;
}

void Arena::Unstage(Slot* slot) {
  if (--slot->users == 0) free_.push_back(slot);
}

}  // namespace plait::shm
