// The Python module of the adapter: joining a group through PyTorch's store, and errors.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "backend.h"
#include "errors.h"
#include "interpreter.h"
#include "plait/init.h"
#include "tensors.h"

namespace plait::c10d_adapter {
namespace {

class TorchStore final : public Store {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  Status Set(const std::string& key, const std::string& value) override {
    try {
      store_->set(key, value);
      return {};
    } catch (const std::exception& error) {
      return Failure(error);
    }
  }

  Result<std::optional<std::string>> Get(const std::string& key) override {
    try {
      return store_->check({key}) ? std::optional(store_->get_to_str(key)) : std::nullopt;
    } catch (const std::exception& error) {
      return Failure(error);
    }
  }

 private:
  static Status Failure(const std::exception& error) {
    const auto* own = dynamic_cast<const c10::Error*>(&error);
    return {Code::kUnavailable,
            c10::str("PyTorch's store, which rank 0 or the launcher keeps, failed: ",
                     own != nullptr ? own->what_without_backtrace() : error.what())};
  }

  c10::intrusive_ptr<c10d::Store> store_;
};

c10::intrusive_ptr<Backend> Join(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                 std::chrono::milliseconds timeout, const std::string& name,
                                 const std::string& alias) {
  const InitOptions options = {.timeout = ToDuration(timeout),
                               .store = std::make_shared<TorchStore>(store),
                               .rank = rank,
                               .size = size,
                               .name = name,
                               .interrupted = python::Interrupted};
  Result<Group> group = [&] {
    const python::WithoutGil released;
    return Init(options);
  }();
  if (PyErr_Occurred() != nullptr) ThrowInterruption();
  if (!group.ok()) throw StatusError(group.status());
  return c10::make_intrusive<Backend>(*group, timeout, alias);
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
      .def_property_readonly("options", &Backend::getBackendOptions);
  module.def("join", Join);
  module.def("close_all", Session::CloseAll);
}

}  // namespace plait::c10d_adapter
