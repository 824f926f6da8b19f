#include "python.h"

#include <pybind11/stl.h>

#include <filesystem>
#include <unordered_map>
#include <unordered_set>

namespace plait::remote {
namespace {

namespace py = pybind11;

// Null for a file of one of the two packages.
const char* UserFile(PyObject* file) {
  static const auto* const folders =
      new std::vector<std::string>(py::module_::import("plait.torch._device")
                                       .attr("own_folders")()
                                       .cast<std::vector<std::string>>());
  // Each key is held, so that its address stays its own.
  static auto* const known = new std::unordered_map<PyObject*, const char*>;
  if (const auto entry = known->find(file); entry != known->end()) return entry->second;
  const std::string name = py::bytes(py::handle(file).attr("encode")("utf-8", "surrogateescape"));
  const bool own = std::ranges::any_of(*folders, [&](auto& it) { return name.starts_with(it); });
  const char* const kept = own ? nullptr : Intern(name);
  if (known->size() < 4096) known->emplace(py::handle(file).inc_ref().ptr(), kept);
  return kept;
}

}  // namespace

const char* Intern(std::string_view file) {
  static auto* const names = new std::unordered_set<std::string>;
  return names->emplace(file).first->c_str();
}

void Raise(const Status& status) {
  const py::gil_scoped_acquire gil;
  if (PyErr_Occurred() == nullptr) {
    py::module_::import("plait._errors")
        .attr("raise_error")(Name(status.code()), py::bytes(status.message()), py::list(),
                             status.derived(), status.task(), "op");
  }
  throw py::error_already_set();
}

void RaiseIfInterrupted() {
  const PyThreadState* state = PyGILState_GetThisThreadState();
  if (state == nullptr) return;
#if PY_VERSION_HEX >= 0x030C0000
  const bool raised = state->current_exception != nullptr;
#else
  const bool raised = state->curexc_type != nullptr;
#endif
  if (raised) Raise({Code::kCancelled, "interrupted"});
}

// A layer's forward is a few frames from its ops. An optimizer's are in no module, however far up.
std::string Label(std::string_view op) {
  constexpr int kMostFrames = 12;
  std::string label(op.substr(op.rfind(':') + 1));
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return label;
  const py::gil_scoped_acquire gil;
  static const py::handle names =
      py::object(py::module_::import("plait.torch._names").attr("suffix_of")).release();
  static const py::handle call =
      py::object(py::module_::import("torch.nn").attr("Module").attr("_call_impl").attr("__code__"))
          .release();
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (int depth = 0; frame && depth < kMostFrames; ++depth) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    if (py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw)))
            .is(call))
      return label + std::string(py::bytes(names(frame.attr("f_locals")["self"])));
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  return label;
}

Site UserSite() {
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return {};
  const py::gil_scoped_acquire gil;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    PyCodeObject* code = PyFrame_GetCode(raw);
    const auto held = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(code));
    if (const char* file = UserFile(code->co_filename)) return {file, PyFrame_GetLineNumber(raw)};
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  return {};
}

}  // namespace plait::remote
