// Reads the arguments of one call. A bad one must not simply raise, because the other ranks have to
// hear of it: so the first is remembered, and the rest of the reading is harmless.
#pragma once

#include <nanobind/nanobind.h>

#include "arrays.h"
#include "plait/plait.h"

namespace plait::python {

class Arguments {
 public:
  // Each takes None for the default.
  void ReadOptions(nanobind::handle key, nanobind::handle timeout, nanobind::handle algorithm);
  void ReadSubdivisions(nanobind::handle subdivisions);
  void ReadCompression(nanobind::handle compress, nanobind::handle residual = nanobind::none());

  Tensor Array(nanobind::handle array, Use use = Use::kRead);
  // A list of arrays, or one cut along its first axis: evenly, or into `splits` rows.
  Parts Cut(nanobind::handle arrays, nanobind::handle splits, int ranks, Use use = Use::kRead);
  ReduceOp Operator(nanobind::handle name);
  int Integer(const char* what, nanobind::handle number);
  Duration Seconds(const char* what, nanobind::handle seconds);
  std::string_view Text(const char* what, nanobind::handle text);

  const CallOptions& options() const { return options_; }
  const Status& error() const { return error_; }

 private:
  void Reject(const char* what, const char* expected, nanobind::handle given);
  template <typename T>
  T Take(Result<T> result);

  CallOptions options_;
  Status error_;
};

}  // namespace plait::python
