// Anything in place of either side's handshake.

#include "fuzz/intruder.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  plait::sim::Intruder intruder;
  const std::string_view bytes = plait::sim::TextOf(data, size);
  intruder.Answer(plait::Purpose::kOverlay, false, std::string(bytes));
  intruder.Connect(std::nullopt);
  intruder.Send(bytes);
  intruder.Finish();
  return 0;
}
