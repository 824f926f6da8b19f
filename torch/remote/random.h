// The one generator that all remote ops draw from.
//
// Its state is a tensor, which goes from each random op to the next, from worker to worker if need
// be. It begins as that of this process's generator, so workers draw the very numbers that this
// process would have. The local generator then jumps elsewhere, so that no number comes twice.
// Handing the state back makes the two generators one again, at the price of a wait.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>

#include "plait/mutex.h"
#include "storage.h"

namespace plait::remote {

// The turn of one op or call.
class Drawing {
 public:
  Drawing();

  // If the op that was to give the state has failed, or its worker is lost, it begins anew.
  Operand StateAt(const PlacePtr& place, Site site) const;
  void Leave(const PlacePtr& place, Handle left) const;
  // Has the local generator go on where the workers stopped. A state that is lost is dropped.
  void HandBack() const;

  // Local or remote. It is undefined while the generator has yet to begin.
  at::Tensor& state() const;

 private:
  std::unique_lock<internal::Mutex> lock_;
};

// While this is true, a local random op of this thread first has the state handed back. One
// that draws a seed always does.
bool& LocalDrawsWait();
void RegisterLocalDraws();

// Whether an op's argument is a generator other than the process's.
bool IsOwnGenerator(const c10::IValue& argument);

}  // namespace plait::remote
