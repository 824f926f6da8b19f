// Anything in the store, in place of another process's details, its addresses and its reason to
// give up.

#include <fuzzer/FuzzedDataProvider.h>

#include "base/wire.h"
#include "bootstrap/bootstrap.h"
#include "fuzz/intruder.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using plait::WireWriter;
  FuzzedDataProvider input(data, size);
  const std::shared_ptr<plait::Store> store = plait::MakeMemoryStore();
  const std::string start = WireWriter().Put(plait::kProtocolVersion).Put(2).bytes();
  (void)store->Set("plait/card/1",
                   (input.ConsumeBool() ? start : "") + input.ConsumeRandomLengthString());
  (void)store->Set(input.ConsumeBool() ? "plait/tcp/1" : "plait/failure",
                   input.ConsumeRemainingBytesAsString());

  plait::sim::World world(1);
  plait::sim::Host host(world);
  plait::Membership membership({host, host, host});
  plait::Patience none = {plait::TimePoint::min()};
  (void)plait::RunBootstrap({*store, 0, 2, none}, std::array{&membership}, -1, "", {});
  return 0;
}
