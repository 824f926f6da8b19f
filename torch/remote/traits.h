// What there is to know about one of PyTorch's ops, from its schema and from experience.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <vector>

namespace plait::remote {

struct Traits {
  explicit Traits(const c10::OperatorHandle& op);

  // False if its arguments switch off its random numbers and the writes that it does not declare,
  // as dropout's do outside training.
  bool Active(const c10::IValue* arguments) const;

  // It only makes or changes views, or asks about them, and so needs no worker.
  bool local = false;
  bool draws = false;
  // Which numbers it is given has no bearing on the shapes of its results.
  bool ignores_numbers = false;
  // Its kernel calls ops that autocast lowers, and so may give another type than is foreseen.
  bool casts_inside = false;
  bool overwrites = false;         // It does not read what it writes to.
  std::vector<int> writes;         // Arguments.
  std::vector<int> hidden_writes;  // Those that the schema does not declare.
  std::vector<int> switches;
  std::vector<int> aliases;  // For each result, the argument that it is, or -1.
  int lengths = -1;          // Those of a packed sequence, which PyTorch wants in this process.
  int device = -1;
  int generator = -1;
};

}  // namespace plait::remote
