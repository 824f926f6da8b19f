// A 64-bit hash that is the same in every process. Not for secrets.
#pragma once

#include <cstdint>
#include <iterator>

namespace plait {

class Hash {
 public:
  template <typename Integer>
  Hash& Add(Integer number) {
    // The finaliser of SplitMix64, a bijection in which every bit affects every other.
    std::uint64_t x = (value_ ^ static_cast<std::uint64_t>(number)) + 0x9e3779b97f4a7c15;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    value_ = x ^ (x >> 31);
    return *this;
  }

  template <typename Range>
  Hash& AddAll(const Range& numbers) {
    Add(std::size(numbers));
    for (const auto number : numbers) {
      // Whether char has a sign differs between architectures.
      Add(sizeof number == 1 ? static_cast<std::uint8_t>(number)
                             : static_cast<std::uint64_t>(number));
    }
    return *this;
  }

  std::uint64_t value() const { return value_; }

 private:
  std::uint64_t value_ = 0;
};

}  // namespace plait
