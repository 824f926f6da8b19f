// What a client knows of a table that it has opened.
#pragma once

#include "plait/table.h"
#include "table/request.h"

namespace plait {

struct Table::Impl {
  table::ShardName ShardAt(std::size_t index) const {
    return {name,
            identity,
            static_cast<std::int64_t>(index),
            static_cast<std::int64_t>(devices.size()),
            *options.width,
            *options.admit_after > 1};
  }

  Cluster cluster;
  std::string name;
  TableOptions options;
  std::vector<std::string> devices;  // By shard.
  std::int64_t identity;
};

}  // namespace plait
