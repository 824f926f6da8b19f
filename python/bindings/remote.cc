#include "remote.h"

#include <fmt/core.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <unordered_map>

#include "arguments.h"

namespace plait::python {
namespace {

namespace nb = nanobind;

bool IsIn(const char* package, const std::string& file) {
  const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), package);
  if (!module.is_valid() || !nb::hasattr(module, "__path__")) return false;
  const nb::list folders(module.attr("__path__"));
  const nb::object folder = nb::module_::import_("os").attr("fsencode")(folders[0]);
  return file.starts_with(std::string(nb::bytes(folder).c_str()) + "/");
}

// A name that lasts as long as the process, or null for a file of the package or of PyTorch.
const char* Intern(nb::handle file) {
  static auto* const known = new std::unordered_map<std::string, bool>;
  static PyObject* recent[16] = {};  // Each is held, so that its address stays its own.
  static const char* recent_names[16] = {};
  const std::size_t slot = (reinterpret_cast<std::uintptr_t>(file.ptr()) >> 4) % 13;
  if (recent[slot] == file.ptr()) return recent_names[slot];
  const std::string name = nb::bytes(file.attr("encode")("utf-8", "surrogateescape")).c_str();
  if (!known->contains(name)) known->emplace(name, IsIn("plait", name) || IsIn("torch", name));
  const auto& [kept, ours] = *known->find(name);
  Py_XDECREF(std::exchange(recent[slot], file.inc_ref().ptr()));
  return recent_names[slot] = ours ? nullptr : kept.c_str();
}

// Python finds a line by reading its function's table from the start, which a small op feels.
int LineOf(PyFrameObject* frame, PyCodeObject* code) {
#if PY_VERSION_HEX >= 0x030B0000
  struct Known {
    PyObject* code;  // It is held, so that its address stays its own.
    int instruction;
    int line;
  };
  static std::array<Known, 251> recent = {};
  auto* object = reinterpret_cast<PyObject*>(code);
  const int instruction = PyFrame_GetLasti(frame);
  Known& known = recent[(reinterpret_cast<std::uintptr_t>(code) + instruction) % recent.size()];
  if (known.code == object && known.instruction == instruction) return known.line;
  const int line = PyFrame_GetLineNumber(frame);
  const nb::object former =
      nb::steal(std::exchange(known, {Py_NewRef(object), instruction, line}).code);
  return line;
#else
  return PyFrame_GetLineNumber(frame);
#endif
}

Attribute ReadAttribute(const std::string& name, nb::handle value) {
  std::int64_t whole = 0;
  double real = 0;
  std::string text;
  Ints ints;
  if (PyBool_Check(value.ptr())) return value.ptr() == Py_True;
  if (nb::try_cast(value, whole, false)) return whole;
  if (PyFloat_Check(value.ptr()) && nb::try_cast(value, real)) return real;
  if (nb::try_cast(value, text, false)) return text;
  if (PyBytes_Check(value.ptr())) {
    return std::string(PyBytes_AS_STRING(value.ptr()), PyBytes_GET_SIZE(value.ptr()));
  }
  if (nb::try_cast(value, ints, false)) return ints;
  Check({Code::kInvalidArgument,
         fmt::format(
             "{} must be a number, a string, a type or a list of 64-bit whole numbers, not {}",
             name, nb::repr(value).c_str())});
  return {};
}

nb::dlpack::dtype DlpackType(DType dtype) {
  using Kind = nb::dlpack::dtype_code;
  Kind kind = dtype >= DType::kComplex64 ? Kind::Complex : Kind::Float;
  if (dtype <= DType::kUInt64) kind = dtype >= DType::kUInt8 ? Kind::UInt : Kind::Int;
  if (dtype == DType::kBool) kind = Kind::Bool;
  if (dtype == DType::kBFloat16) kind = Kind::UInt;  // NumPy lacks it, so the caller casts.
  return {static_cast<std::uint8_t>(kind), static_cast<std::uint8_t>(8 * SizeOf(dtype)), 1};
}

}  // namespace

std::optional<Duration> Seconds(const char* what, nb::handle seconds) {
  if (seconds.is_none()) return std::nullopt;
  Arguments in;
  const Duration time = in.Seconds(what, seconds);
  Check(in.error());
  return time;
}

nb::object ToNumpy(Tensor tensor) {
  auto* kept = new Tensor(std::move(tensor));
  const nb::capsule owner(kept, [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const std::vector<std::size_t> shape(kept->shape().begin(), kept->shape().end());
  return nb::ndarray<nb::numpy>(kept->data(), shape.size(), shape.data(), owner, nullptr,
                                DlpackType(kept->dtype()))
      .cast();
}

Site CallerSite() {
  for (nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
       frame.is_valid();) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    PyCodeObject* code = PyFrame_GetCode(raw);
    const nb::object held = nb::steal(reinterpret_cast<PyObject*>(code));
    if (const char* file = Intern(code->co_filename)) return {file, LineOf(raw, code)};
    frame = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  return {};
}

Attributes ReadAttributes(nb::handle attributes) {
  Attributes read;
  if (attributes.is_none()) return read;
  for (const auto [key, value] : nb::cast<nb::dict>(attributes)) {
    const auto name = nb::cast<std::string>(key);
    read.Add(name, ReadAttribute(name, value));
  }
  return read;
}

CollectiveCall ReadCollective(const nb::tuple& call) {
  Arguments in;
  const ReduceOp op = in.Operator(call[1]);
  in.ReadOptions(nb::none(), nb::none(), call[2]);
  in.ReadSubdivisions(call[3]);
  Check(in.error());
  const CallOptions& options = in.options();
  return {static_cast<CollectiveOp>(nb::cast<int>(call[0])), op, options.algorithm,
          options.subdivisions, options.subdivision_offsets};
}

nb::tuple ToPython(const Dims& shape) {
  nb::list sizes;
  for (const std::int64_t size : shape) sizes.append(size);
  return nb::tuple(sizes);
}

nb::tuple ToPython(const Spec& spec) {
  const std::string_view name = Name(spec.dtype);
  return nb::make_tuple(nb::str(name.data(), name.size()),
                        spec.shape ? nb::object(ToPython(*spec.shape)) : nb::none(), spec.variable);
}

}  // namespace plait::python
