#include "membership/events.h"

#include "base/wire.h"

namespace plait {

std::string LinkFailure::Encode() const {
  return WireWriter().Put(rank).Put(other).PutStatus(why).bytes();
}

std::optional<LinkFailure> LinkFailure::Decode(std::string_view bytes, int size) {
  WireReader reader(bytes);
  LinkFailure failure = {reader.Get<std::int32_t>(), reader.Get<std::int32_t>(),
                         reader.GetStatus()};
  const bool known = failure.rank >= 0 && failure.rank < size && failure.other >= kAnyOpening &&
                     failure.other < size && failure.other != failure.rank;
  if (!reader.Finished() || !known || failure.why.ok()) return std::nullopt;
  return failure;
}

}  // namespace plait
