// Gives a plan contiguous, aligned memory. That is the caller's own unless a tensor is strided or
// misaligned, or the input overlaps the output out of place; such a tensor goes through a copy.
#pragma once

#include "base/scratch.h"
#include "collective/call.h"
#include "collective/port.h"

namespace plait {

inline bool NeedsNoStaging(const Tensor& tensor) {
  const std::size_t alignment = std::min<std::size_t>(SizeOf(tensor.dtype()), 8);
  return tensor.contiguous() &&
         (reinterpret_cast<std::uintptr_t>(tensor.data()) & (alignment - 1)) == 0;
}

class Staging {
 public:
  // Reads the input. Fails only for want of memory.
  Status Begin(const Call& call, int rank, Operands& operands);
  // Writes the output, if it went through a copy.
  void Commit(const Call& call) const;
  void Clear();

 private:
  Status Stage(const Call& call, bool copy_input, Operands& operands);

  Scratch input_;
  Scratch output_;
  bool copy_output_ = false;
};

}  // namespace plait
