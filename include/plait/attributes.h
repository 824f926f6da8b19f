// The settings of an op that are not tensors.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "plait/dtype.h"

namespace plait {

// A shape, or a list of axes.
using Ints = std::vector<std::int64_t>;
using Attribute = std::variant<std::int64_t, double, bool, std::string, DType, Ints>;

// Values by name, in the order in which they were added.
class Attributes {
 public:
  using Entry = std::pair<std::string, Attribute>;

  Attributes() = default;
  Attributes(std::initializer_list<Entry> entries) : entries_(entries) {}

  void Add(std::string name, Attribute value) {
    entries_.emplace_back(std::move(name), std::move(value));
  }
  const std::vector<Entry>& entries() const { return entries_; }
  // Null if there is none.
  const Attribute* Find(std::string_view name) const;

  // T is one of the types of Attribute. A whole number also serves as a double and as a list of
  // one, and a type's name as the type. An attribute that is missing needs a `fallback`.
  template <typename T>
  Result<T> Get(std::string_view name, std::optional<T> fallback = std::nullopt) const;

 private:
  std::vector<Entry> entries_;
};

}  // namespace plait
