// Randomness as an interface, so that a simulator can seed it.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace plait {

class Random {
 public:
  virtual ~Random() = default;
  virtual std::string Bytes(std::size_t count) = 0;
};

// The kernel's generator, fit for secrets. Thread-safe.
Random& SystemRandom();

std::string Hex(std::string_view bytes);

}  // namespace plait
