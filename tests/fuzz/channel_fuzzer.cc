// Anything on the link of a channel: pushes, offers, pieces, credit, and the messages of circuits.

#include <fuzzer/FuzzedDataProvider.h>

#include <cstdlib>

#include "base/wire.h"
#include "rendezvous/channel.h"

namespace plait::rendezvous {
namespace {

struct Sink final : Receiver {
  void OnMessage(Message* message) override { message->link->Release(message); }
  Place PlaceFor(const Header& /*header*/, std::string_view /*key*/) override { return {}; }
};

// Mostly a bundle that is nearly right, to get past the outer checks to the inner ones.
std::string DrawPayload(FuzzedDataProvider& input) {
  WireWriter writer;
  if (input.ConsumeBool()) {
    const auto small = [&] { return input.ConsumeIntegralInRange<std::uint8_t>(0, 3); };
    const std::uint16_t values = small();
    writer.Put<std::uint64_t>(0).Put<std::uint64_t>(0).Put<std::uint32_t>(small()).Put(values);
    for (int value = 0; value < values; ++value)
      writer.Put(input.ConsumeIntegral<std::uint8_t>())
          .Put<std::uint8_t>(1)
          .Put<std::int64_t>(small());
  }
  return writer.PutRaw(input.ConsumeRandomLengthString()).bytes();
}

void Run(FuzzedDataProvider input) {
  const auto ledger = std::make_shared<Ledger>(16 << 20);
  int open = 0;
  {
    LocalHub hub(false);
    Steps steps;
    Channel::Shared shared = {ledger, [&](StepId id) { return steps.Find(id.step); }, [] {}};
    const std::unique_ptr<Link> link = *hub.Take(1, 0);
    const auto channel = std::make_shared<Channel>(shared, 7);
    channel->Attach(*hub.Take(0, 1));
    for (std::uint32_t edge = 0; edge < 3; ++edge, ++open)
      steps.Find(1)->Receive({.source = 7, .edge = edge}, [&](const Result<Bundle>&) { --open; });
    ++open;
    channel->Send({0, 1}, {}, {*Value::Allocate(ledger, DType::kUInt8, {kLargestPush + 1})},
                  [&](const Status&) { --open; });
    for (Sink sink; input.remaining_bytes() > 0; link->Poll(sink)) {
      const auto word = [&]() -> std::uint64_t {
        return input.ConsumeBool() ? input.ConsumeIntegral<std::uint64_t>()
                                   : input.ConsumeIntegralInRange(0, 2);
      };
      Header header = {.group = input.ConsumeIntegralInRange(0, 7) == 7 ? word() : 0,
                       .type = input.ConsumeIntegralInRange<std::uint8_t>(0, 8),
                       .words = {word(), word(), word()}};
      const std::string key = input.ConsumeBool() ? CircuitName{{0, word()}, {}}.Encode()
                                                  : input.ConsumeRandomLengthString(kLongestKey);
      const std::string payload = DrawPayload(input);
      header.key_bytes = static_cast<std::uint16_t>(key.size());
      header.payload_bytes = static_cast<std::uint32_t>(payload.size());
      link->Send({header, key.data(), reinterpret_cast<const std::byte*>(payload.data())});
      channel->Poll();
    }
    channel->Break({Code::kCancelled, "the end"});
    channel->Close();
    steps.CloseAll();
  }
  if (open != 0 || ledger->bytes() != 0) std::abort();
}

}  // namespace
}  // namespace plait::rendezvous

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  plait::rendezvous::Run({data, size});
  return 0;
}
