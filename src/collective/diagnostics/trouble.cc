#include "collective/diagnostics/trouble.h"

#include "base/wire.h"

namespace plait {

std::string CloseNotice::Encode() const {
  WireWriter writer;
  writer.Put(group).PutString(reason).Put(calls_ended);
  writer.Put(static_cast<std::uint32_t>(linked.size()));
  for (const int rank : linked) writer.Put(rank);
  return writer.bytes();
}

std::optional<CloseNotice> CloseNotice::Decode(std::string_view bytes) {
  WireReader reader(bytes);
  CloseNotice closing = {reader.Get<std::uint64_t>(), std::string(reader.GetString()),
                         reader.Get<std::uint64_t>()};
  closing.linked.resize(std::min<std::size_t>(reader.Get<std::uint32_t>(), bytes.size()));
  for (int& rank : closing.linked) rank = reader.Get<std::int32_t>();
  return reader.Finished() ? std::optional(std::move(closing)) : std::nullopt;
}

}  // namespace plait
