// Any replies to a client that has ops and a fetch outstanding. The fetch must end once.

#include <fuzzer/FuzzedDataProvider.h>

#include <cstdlib>

#include "base/log.h"
#include "remote/grpc/codec.h"
#include "sim/fleet.h"

namespace plait::sim {
namespace {

struct DeafDialer final : eager::Dialer {
  struct Deaf final : eager::Stream {
    explicit Deaf(DeafDialer& made_by) : dialer(made_by) {}
    ~Deaf() override { dialer.events = nullptr; }
    bool writable() const override { return true; }
    void Write(eager::Request /*request*/) override {}
    void Ping(std::uint64_t /*context*/) override {}
    DeafDialer& dialer;
  };

  std::unique_ptr<eager::Stream> Dial(const std::string& /*address*/,
                                      eager::Stream::Events& heard) override {
    events = &heard;
    return std::make_unique<Deaf>(*this);
  }

  eager::Stream::Events* events = nullptr;
};

void Run(FuzzedDataProvider input) {
  SetLogLevel(LogLevel::kOff);
  World world(1);
  PollingHost host(world);
  DeafDialer dialer;
  eager::Client client(host.host, host.platform(), dialer,
                       {{}, "here", std::chrono::seconds(1), {}}, [] {});
  const auto reply = [&] {
    v1::Reply wire;
    if (!wire.ParseFromString(input.ConsumeRandomLengthString())) return;
    Result<eager::Reply> decoded = rpc::Decode(wire);
    if (decoded.ok() && dialer.events != nullptr) dialer.events->OnReply(*std::move(decoded));
  };
  client.Join("/job:w/task:0", "there", [](const Status& /*either*/) {});
  if (input.ConsumeBool()) {
    reply();
  } else {
    dialer.events->OnReply(
        {true, eager::Welcome{"/job:w/task:0", "there", 1, 2, {.incarnation = 1}}});
  }
  const eager::RefPtr first = client.Run("exp", {1.0}, {}, {})[0];
  int ends = 0;
  client.Fetch(client.Run("add", {first, first}, {}, {})[0], [&](const Result<Value>&) { ++ends; });
  client.Stats([](const auto& /*stats*/) {});
  while (input.remaining_bytes() > 0) reply();
  world.RunUntil([&] { return ends > 0; }, std::chrono::seconds(5));
  if (ends != 1) std::abort();
  client.Close();
  host.host.Kill();
}

}  // namespace
}  // namespace plait::sim

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  plait::sim::Run({data, size});
  return 0;
}
