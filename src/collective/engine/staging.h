// Gives a plan contiguous, aligned memory for each part. That is the caller's own unless a tensor
// is strided or misaligned, or an input overlaps an output out of place; those go through a copy.
// A part that is too large to be inline needs none, unless it is on a device or the call's sides
// overlap: it becomes a StridedPart.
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
  void Commit() const;
  void Clear() {
    written_.clear();
    on_host_.clear();
  }

 private:
  // Of a range of a tensor's row-major form. On a device that is the whole.
  struct Copy {
    const Tensor* tensor;
    std::size_t first;
    std::size_t bytes;
    std::byte* data = nullptr;
  };

  void Stage(const Call& call, int rank);
  std::byte* MakeCopy(Copy copy, bool read, bool written);
  void Repack(const Copy& copy, bool packs) const;
  template <typename Pointer>
  void AddPiecewise(const Side& side, std::size_t index, bool read, std::vector<Pointer>& starts,
                    std::vector<StridedPart>& strided);
  bool Collides(const Call& call, std::size_t index, int rank) const;

  std::vector<const std::byte*> inputs_;  // By part.
  std::vector<std::byte*> outputs_;
  std::vector<StridedPart> strided_inputs_;
  std::vector<StridedPart> strided_outputs_;
  std::vector<Copy> written_;
  std::vector<Scratch> on_host_;
  DeviceRun* device_ = nullptr;
};

}  // namespace plait
