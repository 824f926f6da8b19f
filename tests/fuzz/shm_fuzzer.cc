// Anything in the cells and release bits of a peer's shared memory.

#include <algorithm>
#include <cstring>

#include "fuzz/intruder.h"
#include "transport/shm/link.h"

namespace plait {
namespace {

// Reads all of every message, and holds on to some.
struct Reader final : Receiver, BufferOwner {
  void OnMessage(Message* message) override {
    sum += std::ranges::count(message->key, 'x');
    sum += std::count(message->payload, message->payload + message->header.payload_bytes,
                      std::byte{1});
    if (message->Intact() && message->header.flags == 0) return message->link->Release(message);
    held.push_back(message);
  }
  Place PlaceFor(const Header& /*header*/, std::string_view /*key*/) override { return {}; }
  void OnSent(std::uint32_t /*cookie*/) override {}

  std::vector<Message*> held;
  std::ptrdiff_t sum = 0;
};

SharedFileView ViewOf(const SharedFile& file) {
  return *SharedFileView::Open(Fd::Adopt(dup(file.fd())));
}

void Run(std::span<const std::uint8_t> bytes) {
  static SharedFile file = *SharedFile::Create("fuzz");
  static const Mapping memory = *file.Map(0, 64 << 10);
  auto* outbox = new (memory.data()) shm::Outbox();
  const auto take = [&](void* to, std::size_t count) {
    count = std::min(count, bytes.size());
    std::copy_n(bytes.data(), count, static_cast<std::uint8_t*>(to));
    bytes = bytes.subspan(count);
  };
  const auto arena = *shm::Arena::Create();
  const std::unique_ptr<Link> link =
      shm::MakeLink({nullptr, arena, *arena->Grow(), *Doorbell::Create(), ViewOf(file),
                     ViewOf(file), outbox, *Doorbell::Create()});
  Reader reader;
  for (std::uint32_t number = 0; !bytes.empty(); ++number) {
    shm::Cell& cell = outbox->cells[number % shm::kCells];
    std::uint64_t released = 0;
    take(&released, 1);
    take(&cell.form, 1);
    take(&cell.header.payload_bytes, 7);
    take(&cell.at, sizeof cell.at);
    outbox->released = released << number % 57;
    cell.stamp = number + 1;
    link->Send({.header = {.payload_bytes = 100}, .payload = memory.data(), .owner = &reader});
    link->Poll(reader);
    link->Flush();
  }
  // A link moves what blocks it to private memory only after many idle polls.
  for (int poll = 0; reader.held.size() >= shm::kSlotsPerLink && poll < 4096; ++poll)
    link->Poll(reader);
  for (Message* message : reader.held) link->Release(message);
}

}  // namespace
}  // namespace plait

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  plait::Run({data, size});
  return 0;
}
