// The Python module of the adapter: what the package needs beyond PyTorch's interface.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "backend.h"
#include "errors.h"
#include "interrupt_watch.h"

namespace plait::c10d_adapter {
namespace {

c10::intrusive_ptr<Backend> Make(c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                                 std::chrono::milliseconds timeout, std::string name,
                                 std::string alias, int global_rank) {
  return c10::make_intrusive<Backend>(
      Backend::Origin{std::move(store), std::move(name), std::move(alias), global_rank}, rank, size,
      timeout);
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): pybind11 fixes the signature.
void Translate(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const StatusError& error) {
    const Status& status = error.status();
    try {
      py::module_::import("plait._errors")
          .attr("raise_error")(Name(status.code()), py::bytes(status.message()),
                               std::vector<int>(status.ranks().begin(), status.ranks().end()),
                               status.derived());
    } catch (py::error_already_set& raised) {
      raised.restore();
    }
  }
}

}  // namespace

PYBIND11_MODULE(plait_torch_adapter, module) {
  py::register_exception_translator(Translate);
  const py::object base = py::module_::import("torch._C._distributed_c10d").attr("Backend");
  py::class_<Backend, c10::intrusive_ptr<Backend>>(module, "Backend", base)
      .def(py::init(&Make))
      .def("_set_default_timeout", &Backend::setTimeout)
      .def_property_readonly("options", &Backend::getBackendOptions)
      .def_property_readonly("global_rank", &Backend::global_rank)
      .def_property_readonly("global_ranks", &Backend::global_ranks)
      .def_property_readonly("host", &Backend::host)
      .def("get_error", &Backend::getError)  // Older releases lack it on the base class.
      // PyTorch asks this of the ranks outside a new group, once the world is bound to a device.
      .def("perform_nocolor_split", [](Backend& /*self*/, const py::object& /*device*/) {})
      .def_property_readonly("keeps_its_ranks", &Backend::keeps_its_ranks)
      .def("join", &Backend::Join)
      .def("join_within", &Backend::JoinWithin)
      .def("use_store", &Backend::UseStore)
      .def("carry_on", &Backend::CarryOn)
      .def("grow", &Backend::Grow)
      .def("address", &Backend::address)
      .def_property_readonly("newcomers", &Backend::newcomers)
      .def("compressed_mean", &Backend::CompressedMean);
  module.def("join_job", &Backend::JoinJob);
  module.def("close_all", [](const std::string& reason) {
    Session::CloseAll(reason, nullptr);
    ThrowIfFailed({});
  });
  module.def("watch_for_interrupts", WatchForInterrupts);
}

}  // namespace plait::c10d_adapter
