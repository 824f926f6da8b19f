// Gives a plan contiguous, aligned memory for each part. That is the caller's own unless a tensor
// is strided or misaligned, or an input overlaps an output out of place; those go through a copy.
#pragma once

#include <vector>

#include "base/scratch.h"
#include "collective/call.h"
#include "collective/engine/port.h"
#include "tensor/device_run.h"

namespace plait {

inline bool NeedsNoStaging(const Tensor& tensor) {
  const std::size_t alignment = std::min<std::size_t>(SizeOf(tensor.dtype()), 8);
  return tensor.contiguous() &&
         (reinterpret_cast<std::uintptr_t>(tensor.data()) & (alignment - 1)) == 0;
}

class Staging {
 public:
  // Reads the inputs. Fails only for want of memory. With a `device`, both this and Commit only add
  // to its next batch.
  Status Begin(const Call& call, int rank, Buffers& buffers, DeviceRun* device);
  // Writes the outputs that went through a copy.
  void Commit(const Call& call) const;
  void Clear() {
    copies_.clear();
    on_host_.clear();
  }

 private:
  void Stage(const Call& call, int rank);
  std::byte* Copy(const Tensor& tensor, bool packed);
  void Repack(const Tensor& tensor, bool packs, std::byte* packed) const;
  bool Collides(const Call& call, std::size_t index, int rank) const;

  std::vector<const std::byte*> inputs_;  // By part.
  std::vector<std::byte*> outputs_;
  std::vector<std::byte*> copies_;  // Those of outputs come first, in their order.
  std::vector<Scratch> on_host_;
  DeviceRun* device_ = nullptr;
};

}  // namespace plait
