#include "arguments.h"

#include <fmt/core.h>

#include <climits>

#include "arrays.h"

namespace plait::python {

namespace nb = nanobind;

template <typename T>
T Arguments::Take(Result<T> result) {
  if (result.ok()) return *std::move(result);
  if (error_.ok()) error_ = result.status();
  return {};
}

void Arguments::Reject(const char* what, const char* expected, nb::handle given) {
  PyErr_Clear();
  if (!error_.ok()) return;
  error_ = {Code::kInvalidArgument,
            fmt::format("{} is {:.80}, but must be {}", what, nb::repr(given).c_str(), expected)};
}

void Arguments::ReadOptions(nb::handle key, nb::handle timeout, nb::handle algorithm) {
  if (!key.is_none()) {
    options_.key = Text("the key", key);
    if (options_.key.empty()) Reject("the key", "a string that is not empty", key);
  }
  if (!timeout.is_none()) options_.timeout = Seconds("the timeout", timeout);
  if (!algorithm.is_none()) {
    options_.algorithm = Take(ParseAlgorithm(Text("the algorithm", algorithm)));
  }
}

void Arguments::ReadSubdivisions(nb::handle subdivisions) {
  if (subdivisions.is_none()) return;
  if (nb::isinstance<nb::list>(subdivisions) || nb::isinstance<nb::tuple>(subdivisions)) {
    for (const nb::handle offset : subdivisions) {
      options_.subdivision_offsets.push_back(Integer("a subdivision offset", offset));
    }
  } else {
    options_.subdivisions = Integer("subdivisions", subdivisions);
  }
  if (options_.subdivisions == 0 && options_.subdivision_offsets.empty()) {
    Reject("subdivisions", "a count from 1, or a list of offsets", subdivisions);
  }
}

Tensor Arguments::Array(nb::handle array) { return Take(ViewArray(array)); }

ReduceOp Arguments::Operator(nb::handle name) {
  return Take(ParseReduceOp(Text("the operator", name)));
}

int Arguments::Integer(const char* what, nb::handle number) {
  const Py_ssize_t value = PyNumber_AsSsize_t(number.ptr(), nullptr);
  if (PyErr_Occurred() == nullptr && value >= INT_MIN && value <= INT_MAX) {
    return static_cast<int>(value);
  }
  Reject(what, "a whole number of 32 bits", number);
  return 0;
}

Duration Arguments::Seconds(const char* what, nb::handle seconds) {
  constexpr double kForever = 1e9;
  const double value = PyFloat_AsDouble(seconds.ptr());
  if (value >= kForever) return Duration::max();
  if (value >= 0) return std::chrono::ceil<Duration>(std::chrono::duration<double>(value));
  Reject(what, "a number of seconds, not negative", seconds);
  return Duration::max();
}

std::string_view Arguments::Text(const char* what, nb::handle text) {
  Py_ssize_t size = 0;
  if (const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) {
    return {data, static_cast<std::size_t>(size)};
  }
  Reject(what, "a string", text);
  return {};
}

}  // namespace plait::python
