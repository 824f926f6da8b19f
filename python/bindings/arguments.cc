#include "arguments.h"

#include <fmt/core.h>
#include <nanobind/stl/string_view.h>

#include <climits>

#include "base/number.h"

namespace plait::python {

namespace nb = nanobind;

namespace {

bool IsSequence(nb::handle object) {
  return nb::isinstance<nb::list>(object) || nb::isinstance<nb::tuple>(object);
}

// The entries of a list, a range, an array or the like. Nothing for anything else.
std::optional<nb::list> Entries(nb::handle object) {
  if (nb::isinstance<nb::str>(object) || nb::isinstance<nb::bytes>(object) ||
      (PySequence_Check(object.ptr()) == 0 && !nb::hasattr(object, "__dlpack__"))) {
    return std::nullopt;
  }
  if (PyObject* list = PySequence_List(object.ptr())) return nb::steal<nb::list>(list);
  PyErr_Clear();
  return std::nullopt;
}

// Negative unless it is a number, a timedelta, or a text like "30s".
double InSeconds(nb::handle time) {
  if (nb::isinstance<nb::str>(time)) {
    std::string_view text;
    return nb::try_cast(time, text) ? ParseSeconds(text).value_or(-1) : -1;
  }
  // As a number it is a count of some other unit.
  if (std::string_view(Py_TYPE(time.ptr())->tp_name) == "numpy.timedelta64") return -1;
  const bool delta = PyNumber_Check(time.ptr()) == 0 && nb::hasattr(time, "total_seconds");
  return PyFloat_AsDouble(delta ? time.attr("total_seconds")().ptr() : time.ptr());
}

}  // namespace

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
  if (const std::optional<nb::list> offsets = Entries(subdivisions)) {
    for (const nb::handle offset : *offsets) {
      options_.subdivision_offsets.push_back(Integer("a subdivision offset", offset));
    }
  } else {
    options_.subdivisions = Integer("subdivisions", subdivisions);
  }
  if (options_.subdivisions == 0 && options_.subdivision_offsets.empty()) {
    Reject("subdivisions", "a count from 1, or a list of offsets", subdivisions);
  }
}

void Arguments::ReadCompression(nb::handle compress, nb::handle residual) {
  if (!compress.is_none()) options_.compress = Take(ParseCompression(Text("compress", compress)));
  if (residual.is_none()) return;
  const Result<Tensor> view = ViewArray(residual, Use::kWritten);
  options_.residual = Take(view.ok() ? view : view.status().WithContext("the residual"));
}

Tensor Arguments::Array(nb::handle array, Use use) { return Take(ViewArray(array, use)); }

Parts Arguments::Cut(nb::handle arrays, nb::handle splits, int ranks, Use use) {
  if (IsSequence(arrays)) {
    if (!splits.is_none()) Reject("splits", "None for a list of arrays", splits);
    std::vector<Tensor> list;
    for (const nb::handle array : arrays) list.push_back(Array(array, use));
    return list;
  }
  Tensor whole = Array(arrays, use);
  const std::int64_t height = whole.shape().empty() ? 1 : whole.shape()[0];
  if (splits.is_none()) {
    if (height % ranks != 0 && error_.ok()) {
      error_ = {Code::kInvalidArgument,
                fmt::format("{} rows do not make {} equal parts: pass splits", height, ranks)};
    }
    return whole;
  }
  std::vector<std::size_t> counts;
  const std::optional<nb::list> entries = Entries(splits);
  std::int64_t left = entries ? height : -1;
  for (std::size_t i = 0; left >= 0 && i < entries->size(); ++i) {
    const Py_ssize_t rows = PyNumber_AsSsize_t(nb::object((*entries)[i]).ptr(), nullptr);
    left = rows < 0 ? -1 : left - rows;
    counts.push_back(height == 0 ? 0 : whole.count() / height * rows);
  }
  if (left != 0 || std::ssize(counts) != ranks) {
    Reject("splits",
           fmt::format("a list of {} whole numbers that add up to {}", ranks, height).c_str(),
           splits);
  }
  return {std::move(whole), std::move(counts)};
}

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
  const double value = InSeconds(seconds);
  if (value >= kForever) return Duration::max();
  if (value >= 0) return std::chrono::ceil<Duration>(std::chrono::duration<double>(value));
  Reject(what, "a number of seconds, not negative, or a time like \"30s\"", seconds);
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
