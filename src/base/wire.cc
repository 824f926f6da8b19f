#include "base/wire.h"

#include <vector>

namespace plait {

WireWriter& WireWriter::PutStatus(const Status& status) {
  constexpr std::size_t kLongestMessage = 16 << 10;
  Put(status.code()).Put(status.derived()).PutString(status.message().substr(0, kLongestMessage));
  Put(static_cast<std::uint32_t>(status.ranks().size()));
  for (const std::int32_t rank : status.ranks()) Put(rank);
  return *this;
}

std::string_view WireReader::GetRaw(std::size_t size) {
  if (size > rest_.size()) ok_ = false;
  if (!ok_) return {};
  const std::string_view bytes = rest_.substr(0, size);
  rest_.remove_prefix(size);
  return bytes;
}

Status WireReader::GetStatus() {
  const auto code = Get<Code>();
  const bool derived = Get<bool>();
  const std::string_view message = GetString();
  if (code > Code::kInternal) ok_ = false;
  std::vector<int> ranks;
  for (auto count = Get<std::uint32_t>(); count > 0 && ok_; --count) {
    ranks.push_back(Get<std::int32_t>());
  }
  return ok_ ? Status(code, std::string(message), std::move(ranks), derived) : Status();
}

}  // namespace plait
