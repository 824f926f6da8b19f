// What one lookup or update asks of one device, for all its tables.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "plait/attributes.h"
#include "plait/tensor.h"

namespace plait::table {

// The item of a client's stream that a kernel runs for.
struct Origin {
  std::uint64_t context = 0;
  std::uint64_t item = 0;
};

// The shard that a client takes a device to have.
struct ShardName {
  std::string table;
  std::int64_t identity = 0;
  std::int64_t index = 0;
  std::int64_t shards = 0;
  std::int64_t width = 0;
  bool counted = false;  // Whether the ids come with how often each was seen.
};

// The attributes "tables" and "shards".
Attributes Encode(std::span<const ShardName> shards);

// It views the tensor that it was decoded from.
struct Request {
  struct Part {
    ShardName shard;
    std::span<const std::int64_t> ids;
    std::span<const std::int64_t> counts;
    std::size_t offset = 0;  // Of its rows among the floats.
  };

  // `ids` is int64: the number of ids of each table, and then each table's ids and counts.
  static Result<Request> Decode(const Attributes& attributes, const Tensor& ids);

  std::vector<Part> parts;
  std::size_t floats = 0;  // In the rows or the gradients of all parts.
};

// The tensors behind it must last until it has ended.
struct Update {
  Request request;
  const float* gradients = nullptr;
  Origin origin;
  std::string trainer;  // As messages name it.
  // The devices that have a part of the same update, one to a line, and what the item's id rises by
  // from each to the next. `position` is this one's line.
  std::string devices;
  std::uint64_t stride = 0;
  std::uint64_t position = 0;
};

}  // namespace plait::table
