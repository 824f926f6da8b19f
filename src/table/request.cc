#include "table/request.h"

#include "base/try.h"
#include "base/wording.h"
#include "table/config.h"

namespace plait::table {
namespace {

constexpr std::size_t kNumbersOfShard = 5;

}  // namespace

Attributes Encode(std::span<const ShardName> shards) {
  std::string tables;
  Ints numbers;
  for (const ShardName& shard : shards) {
    tables += (tables.empty() ? "" : "\n") + shard.table;
    numbers.insert(numbers.end(),
                   {shard.identity, shard.index, shard.shards, shard.width, shard.counted ? 1 : 0});
  }
  return {{"tables", std::move(tables)}, {"shards", std::move(numbers)}};
}

Result<Request> Request::Decode(const Attributes& attributes, const Tensor& ids) {
  PLAIT_TRY(const std::string tables, attributes.Get<std::string>("tables"));
  PLAIT_TRY(const Ints numbers, attributes.Get<Ints>("shards"));
  const auto malformed = [] { return Invalid("the ids do not fit the tables that it names"); };
  std::vector<std::string> names = Split(tables, '\n');
  if (numbers.size() != kNumbersOfShard * names.size() || ids.dtype() != DType::kInt64 ||
      ids.count() < names.size()) {
    return malformed();
  }
  const std::span<const std::int64_t> all = ids.elements<const std::int64_t>();
  std::span<const std::int64_t> left = all.subspan(names.size());
  Request request;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const std::int64_t* own = &numbers[kNumbersOfShard * i];
    Part part = {{std::move(names[i]), own[0], own[1], own[2], own[3], own[4] != 0}};
    const auto count = static_cast<std::size_t>(all[i]);
    const std::size_t runs = part.shard.counted ? 2 : 1;
    if (count > left.size() / runs || part.shard.width < 1 || part.shard.width > kWidest)
      return malformed();
    part.ids = left.first(count);
    part.counts = left.subspan(count, (runs - 1) * count);
    left = left.subspan(runs * count);
    part.offset = request.floats;
    request.floats += count * part.shard.width;
    request.parts.push_back(std::move(part));
  }
  if (!left.empty()) return malformed();
  return request;
}

}  // namespace plait::table
