// Anything on a TCP link: messages, and in them signatures, pieces, offers, closes and statements.

#include <fuzzer/FuzzedDataProvider.h>

#include "fuzz/intruder.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  FuzzedDataProvider input(data, size);
  std::string stream;
  // Most bytes are wrapped as they should be, to get past the link to the calls.
  while (input.remaining_bytes() > 0) {
    const auto type = input.ConsumeIntegralInRange<std::uint8_t>(0, 6);
    if (type == 0) {
      stream += input.ConsumeRandomLengthString();
      continue;
    }
    plait::Header header = {.group = input.ConsumeIntegralInRange<std::uint8_t>(0, 7) / 6U,
                            .type = type,
                            .flags = input.ConsumeIntegralInRange<std::uint8_t>(0, 15)};
    const std::string key = input.PickValueInArray({"", "r", "t", "a", "other"});
    // A mismatch is followed by a statement of 544 bytes.
    header.payload_bytes = input.PickValueInArray({0, 8, 16, 64, 96, 160, 544, 3});
    header.key_bytes = static_cast<std::uint16_t>(key.size());
    std::string words = input.ConsumeRandomLengthString(sizeof header.words);
    words.copy(reinterpret_cast<char*>(header.words.data()), sizeof header.words);
    std::string payload = input.ConsumeRandomLengthString(header.payload_bytes);
    payload.resize(header.payload_bytes);
    stream.append(reinterpret_cast<const char*>(&header), sizeof header)
        .append(key)
        .append(payload);
  }
  plait::sim::Intruder intruder;
  intruder.Answer(plait::Purpose::kLink, true, stream);
  intruder.StartCalls();
  intruder.Finish();
  return 0;
}
