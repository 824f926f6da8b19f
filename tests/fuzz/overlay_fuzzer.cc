// Anything on an overlay connection: frames, and in them aborts, closings, activities and votes.

#include <fuzzer/FuzzedDataProvider.h>

#include "base/wire.h"
#include "fuzz/intruder.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  FuzzedDataProvider input(data, size);
  plait::sim::Intruder intruder;
  intruder.StartCalls();
  intruder.Connect(plait::Purpose::kOverlay);
  if (input.ConsumeBool()) intruder.StartShrinking();
  // Most bytes are wrapped as they should be, to get past the outer parsers to the inner ones.
  for (std::uint64_t number = 1; input.remaining_bytes() > 0; ++number) {
    const auto form = input.ConsumeIntegralInRange<std::uint8_t>(0, 11);
    const std::string bytes = input.ConsumeRandomLengthString();
    plait::WireWriter frame;
    if (form < 6) frame.Put<std::uint8_t>(1).Put(1).Put(number).Put(form).PutString(bytes);
    if (form >= 6 && form < 10)
      frame.Put<std::uint8_t>(2).Put(1).Put<std::uint8_t>(form - 6).PutString(bytes);
    if (form == 10) frame.PutRaw(bytes);
    intruder.Send(form == 11 ? bytes : plait::WireWriter().PutString(frame.bytes()).bytes());
  }
  intruder.Finish();
  return 0;
}
