// What names a transfer or a collective call: a step, and a key within it.
#pragma once

#include <compare>
#include <cstdint>

namespace plait::rendezvous {

// A step in a cluster that has many clients.
struct StepId {
  auto operator<=>(const StepId&) const = default;

  std::uint64_t context = 0;
  std::uint64_t step = 0;
};

struct Key {
  auto operator<=>(const Key&) const = default;

  std::uint64_t source = 0;  // The incarnation of the task that sends.
  std::uint64_t frame = 0;
  std::uint64_t iteration = 0;
  std::uint32_t edge = 0;  // Stands for a source device, a destination and what goes between them.
};

}  // namespace plait::rendezvous
