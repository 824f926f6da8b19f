// The partial results of a reduction whose own type could not hold them.
//
// They are *wide*: float32 for a half type, and 64 bits for the mean of integers. Inputs and final
// results stay *narrow*, so the size of a piece says which of the two it is.
//
// Between hosts a partial sum of halves is rounded, so that it takes no more bytes than an input.
// Large elements are not: they might not fit, and their errors could add up to carry a sum that
// fits over the edge. A piece with any such element travels wide.
#pragma once

#include <span>

#include "collective/algorithms/plan.h"
#include "tensor/device_run.h"
#include "tensor/reduce.h"

namespace plait {

class Partials {
 public:
  Partials() = default;
  // `reduction` is in the narrow type.
  Partials(const Reduction& reduction, const Widening& widening)
      : reduction_(reduction), widening_(widening) {}

  // Reduces operands of which `wide` says the type. `out` may be one of them, and is narrow for the
  // final op.
  void Merge(std::span<const std::byte* const> operands, const std::vector<bool>& wide,
             bool final_op, std::byte* out, std::size_t count) const;
  // The same as commands of the device's next batch, with the same bits.
  void Merge(DeviceRun& device, std::vector<const std::byte*> operands,
             const std::vector<bool>& wide, bool final_op, std::byte* out, std::size_t count) const;

  // Readies a piece in host memory for another host, in place. Gives its bytes.
  std::size_t Round(std::byte* piece, std::size_t count) const;

 private:
  Reduction reduction_ = {};
  Widening widening_;
};

}  // namespace plait
