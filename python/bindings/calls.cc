#include "calls.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"

namespace plait::python {

void Check(const Status& status, const char* doing) {
  namespace nb = nanobind;
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  ReleaseArrays();
  if (status.ok()) return;
  nb::module_::import_("plait._errors")
      .attr("raise_error")(Name(status.code()),
                           nb::bytes(status.message().data(), status.message().size()),
                           std::vector<int>(status.ranks().begin(), status.ranks().end()),
                           status.derived(), status.task(), doing);
}

}  // namespace plait::python
