// Random functions with branches, loops, calls, variables, collectives and dead values, and a
// serial interpreter for them that knows nothing of graphs.
#pragma once

#include <optional>
#include <vector>

#include "plait/function.h"
#include "sim/world.h"

namespace plait::sim {

// All elements of a tensor are equal, so one number stands for it. Nothing is a dead one.
using Number = std::optional<std::uint64_t>;

struct Statement;
// Each statement appends to the values that it can see. The results are among those.
struct Block {
  std::vector<Statement> statements;
  std::vector<int> results;
};

struct Statement {
  enum Kind : std::uint8_t {
    kAdd,
    kMultiply,
    kConstant,
    kRead,
    kAssign,
    kAssignAdd,
    kAllReduce,
    kSwitch,  // Gives one side only.
    kMerge,   // Of both sides of a switch, each changed on its own device.
    kCond,
    kLoop,
    kCall,
  };

  Kind kind;
  std::vector<int> operands;
  std::vector<int> devices;
  int number;  // A constant, a variable, a side, or a limit on parallel iterations.
  std::vector<Block> blocks;
};

struct RandomFunction {
  static constexpr int kArguments = 2;
  static constexpr int kVariables = 3;  // They follow the arguments.

  static RandomFunction Draw(World& world);

  std::vector<Number> Interpret(std::vector<Number> arguments,
                                std::vector<std::uint64_t>& variables) const;
  // Its tensors have `length` elements of uint64. Device d of the function is `devices[d % size]`.
  Result<Function> Build(std::int64_t length, const std::vector<std::string>& devices) const;

  Block body;
};

}  // namespace plait::sim
