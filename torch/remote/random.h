// The one generator that all remote ops draw from.
//
// Its state is a tensor, which goes from each random op to the next, from worker to worker if need
// be. So after the same seed, workers draw the very numbers that this process would.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>

#include "storage.h"

namespace plait::remote {

// The turn of one op or call.
class Drawing {
 public:
  Drawing();

  // It may be local or remote. If the op that was to give it has failed, or its worker is lost,
  // the generator begins again from a seed that follows from the last.
  at::Tensor state() const;
  Operand StateAt(const PlacePtr& place, Site site) const;
  void Leave(const PlacePtr& place, Handle state);
  void Set(at::Tensor state);
  void Seed(std::uint64_t seed);

 private:
  std::unique_lock<std::mutex> lock_;
};

}  // namespace plait::remote
