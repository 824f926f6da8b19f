// The Python module of remote tensors.

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/DeviceGuard.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/utils/pybind.h>

#include "function.h"
#include "kernels.h"
#include "python.h"
#include "random.h"
#include "traits.h"
#include "transfer.h"

namespace plait::remote {
namespace {

// All that a capture takes for granted about these.
py::bytes Signature(const std::vector<at::Tensor>& tensors) {
  aten::Writer key;
  for (const at::Tensor& tensor : tensors) {
    const Remote* remote = Remote::Of(tensor);
    key.Put(remote != nullptr ? remote->place.get() : nullptr).Put(tensor.requires_grad());
    key.PutLayout(Layout::Of(tensor));
  }
  return key.bytes();
}

// Waits until these have been computed, and raises the first one's error.
void Check(const std::vector<at::Tensor>& tensors) {
  std::vector<Future<>> computed;
  for (const at::Tensor& tensor : tensors) {
    const Remote* remote = Remote::Of(tensor);
    if (remote != nullptr && remote->contents) computed.push_back(remote->contents->handle.Ready());
  }
  for (const Future<>& future : computed) Wait(future);
}

void BindStorages(py::module_& module) {
  module.def("anchor", [](const at::Tensor& tensor) { Remote::Checked(tensor).anchored = true; });
  module.def("let_recover",
             [](const at::Tensor& tensor) { Remote::Checked(tensor).recovers = true; });
  module.def("check", Check);
  module.def("mark_unloaded",
             [](const at::Tensor& tensor) { Remote::Checked(tensor).unloaded = true; });
  module.def("is_unloaded",
             [](const at::Tensor& tensor) { return Remote::Checked(tensor).unloaded; });
  module.def("name_of",
             [](const at::Tensor& it) { return Remote::Checked(it).place->options.device; });
  module.def("is_at", [](const at::Tensor& tensor, c10::Device device) {
    return tensor.device() == device && Remote::Checked(tensor).place == PlaceOf(device);
  });
  module.def("hold", [](const py::capsule& bytes, const at::Tensor& like, c10::Device device) {
    return MakeTensor(PlaceOf(device), Layout::Of(like), *bytes.get_pointer<Handle>());
  });
  // The tensor has been written, and must outlive the capsule.
  module.def("contents", [](const at::Tensor& tensor) {
    return py::capsule(&Remote::Checked(tensor).contents->handle, "plait.Handle");
  });
  module.def("copy_to", CopyTo);
  module.def("load", Load);
  module.def("snapshot", Snapshot);
  module.def("rebind", Rebind);
  module.def("signature", Signature);
  module.def("view",
             [](const at::Tensor& whole, std::string_view layout, const std::string& slots) {
               std::vector<std::int64_t> numbers(slots.size() / sizeof(std::int64_t));
               std::memcpy(numbers.data(), slots.data(), numbers.size() * sizeof(std::int64_t));
               aten::Reader reader(layout);
               reader.UseSlots(numbers);
               return reader.GetLayout().View(whole.storage());
             });
}

void BindGenerator(py::module_& module) {
  module.def("set_state", [](const at::Tensor& state) { Drawing().state() = Snapshot(state); });
  module.def("drop_state", [] { Drawing().state() = at::Tensor(); });
  module.def("hand_back_state", [] { Drawing().HandBack(); });
  module.def("local_draws_wait", [] { return LocalDrawsWait(); });
  module.def("set_local_draws_wait", [](bool wait) { LocalDrawsWait() = wait; });
  module.def("make_default_generator", [](const py::handle& generator) {
    TORCH_CHECK(THPGenerator_Check(generator.ptr()), "it is no generator");
    reinterpret_cast<THPGenerator*>(generator.ptr())->cdata = at::detail::getDefaultCPUGenerator();
  });
}

void BindCapture(py::module_& module) {
  module.attr("release") = aten::kRelease;
  module.def("number_of_type", [](c10::ScalarType type) { return static_cast<int>(type); });
  module.def("number_of_format", [](c10::MemoryFormat it) { return static_cast<int>(it); });
  py::class_<Traits>(module, "Traits")
      .def(py::init([](const std::string& name, const std::string& overload) {
        return Traits(
            c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()));
      }))
      .def_readonly("local", &Traits::local)
      .def_readonly("draws", &Traits::draws)
      .def_readonly("casts_inside", &Traits::casts_inside)
      .def_readonly("writes", &Traits::writes)
      .def_readonly("hidden_writes", &Traits::hidden_writes)
      .def_readonly("switches", &Traits::switches)
      .def_readonly("aliases", &Traits::aliases);
  py::class_<Graph>(module, "Graph")
      .def(py::init<const std::string&, const std::vector<int>&, bool,
                    const std::vector<Graph::Node>&, const std::vector<int>&, int>())
      .def("call", &Graph::Call)
      .def("explain", [](const Graph& self, const std::string& slots,
                         const std::vector<at::Tensor>& arguments) {
        return py::bytes(self.Explain(slots, arguments));
      });
}

}  // namespace

PYBIND11_MODULE(plait_torch_remote, module) {
  module.attr("most_devices") = kMostPlaces;
  module.def("register", [] {
    RegisterDevice();
    RegisterKernels();
    RegisterLocalDraws();
  });
  module.def("set_place", [](int index, const py::capsule& cluster, std::string name,
                             bool in_process) {
    const c10::Device device(c10::DeviceType::PrivateUse1, static_cast<c10::DeviceIndex>(index));
    const auto* owner = cluster.get_pointer<Cluster>();
    SetPlace(index,
             std::make_shared<Place>(Place{*owner, owner, {std::move(name)}, device, in_process}));
  });
  module.def("on_device", [](c10::Device device, const py::function& work) {
    const c10::DeviceGuard current(device);
    return work();
  });
  BindGenerator(module);
  BindStorages(module);
  BindCapture(module);
}

}  // namespace plait::remote
