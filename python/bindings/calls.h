// What every binding does around its call into the library.
#pragma once

#include <nanobind/nanobind.h>

#include "../../torch/interpreter.h"
#include "plait/status.h"

namespace plait::python {

// Raises the status, if it is an error. An exception from a signal handler goes before the
// cancellation that it caused. `doing` is "op" or "trace" where those have their own exception.
void Check(const Status& status, const char* doing = "");

template <typename T>
T Checked(Result<T> result, const char* doing = "") {
  Check(result.status(), doing);
  return *std::move(result);
}

template <typename Work>
auto Unlocked(Work work) {
  const WithoutGil released;
  return work();
}

// Binds a method whose arguments may all be None.
template <typename Result, typename Class, typename Self, typename... Rest>
void Bind(nanobind::class_<Class>& type, const char* name, Result (*method)(Self&, Rest...)) {
  type.def(name, method, ((void)sizeof(Rest), nanobind::arg().none())...);
}

}  // namespace plait::python
