// One device's share of a table.
#pragma once

#include "table/json.h"
#include "table/optimizer.h"
#include "table/rows.h"

namespace plait::table {

using Ids = std::span<const std::int64_t>;

// How clients tell a table or a variable from another that has had its name.
struct Identity {
  bool Admits(std::int64_t claimed) const { return agreed != 0 && (restored || claimed == agreed); }

  std::int64_t own = 0;     // Drawn when the shard or the variable is made.
  std::int64_t agreed = 0;  // The hash of all shards' own. Until it is set, nothing is served.
  bool restored = false;    // It then stands in for any of its name.
};

// Its partition's mutex guards it.
struct Shard {
  Shard(Json own_spec, const Config& own_config, std::size_t own_index,
        const std::shared_ptr<Ledger>& ledger);

  // `counts` says how often each id was seen, and may be empty if ids need only one sighting.
  Status Lookup(Ids ids, Ids counts, bool read_only, float* values);
  // An update has two stages, of which only the first can fail.
  Result<std::vector<Rows::Number>> Resolve(Ids ids);
  void Update(std::span<const Rows::Number> numbers, const float* gradients);

  const Json spec;  // The options, the devices, and the name that chose those.
  const std::size_t index;
  const std::size_t shards;
  Config config;
  Identity identity;
  std::uint64_t step = 0;
  Rows rows;
  Rows sightings;  // Of the ids that have no row yet: one uint32 each.
  // The files of the last checkpoint, which lack only the changed rows, and its name.
  Json saved_files = Json::array();
  std::string saved_as;

 private:
  Result<Rows::Number> AddRow(std::int64_t id);
  Result<Rows::Number> See(std::int64_t id, std::int64_t count);
};

}  // namespace plait::table
