// What ops take, whether they run at once or are added to a graph.
#pragma once

#include <complex>
#include <cstdint>
#include <source_location>
#include <variant>
#include <vector>

#include "plait/call_options.h"
#include "plait/tensor.h"

namespace plait {

// A tensor is copied. A plain number takes its type from the other operands, as in NumPy.
template <typename Reference>
using OperandOf = std::variant<Reference, Tensor, bool, std::int64_t, double, std::complex<double>>;

// The place in the user's program that errors name. `file` must last as long as the process.
struct Site {
  static Site Here(std::source_location caller = std::source_location::current()) {
    return {caller.file_name(), static_cast<int>(caller.line())};
  }

  const char* file = "";
  int line = 0;
};

// Each takes one tensor from every member, and gives every member one, as the calls of Group do.
enum class CollectiveOp : std::uint8_t { kAllReduce, kAllGather, kReduceScatter, kAllToAll };

// One of those, and how it is done. The last three are as in CallOptions.
struct CollectiveCall {
  CollectiveOp collective = CollectiveOp::kAllReduce;
  ReduceOp op = ReduceOp::kSum;  // For those that reduce.
  Algorithm algorithm = Algorithm::kAuto;
  int subdivisions = 0;
  std::vector<int> subdivision_offsets;
};

}  // namespace plait
