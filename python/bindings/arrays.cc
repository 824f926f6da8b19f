#include "arrays.h"

#include <fmt/core.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include <atomic>
#include <bit>

#include "plait/accelerator.h"

namespace plait::python {
namespace {

namespace nb = nanobind;

// What keeps an array's memory in place.
struct Hold {
  Hold() = default;
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;
  ~Hold() { PyBuffer_Release(&buffer); }

  Py_buffer buffer = {};
  nb::ndarray<nb::ro> dlpack;
  Hold* next = nullptr;
};

std::atomic<Hold*> dropped{nullptr};  // Publishes the list that it heads.

void Drop(Hold* hold) {
  if (PyGILState_Check() != 0) {
    delete hold;
    return;
  }
  Hold* head = dropped.load(std::memory_order_relaxed);
  do {
    hold->next = head;
  } while (!dropped.compare_exchange_weak(head, hold, std::memory_order_release,
                                          std::memory_order_relaxed));
}

struct Layout {
  void* data = nullptr;
  Dims shape;
  Dims strides;
  std::int64_t item_bytes = 1;
  DType dtype = DType::kBytes;
  std::string type_name;  // If it is opaque.
  bool read_only = false;
  Accelerator* gpu = nullptr;
  void* stream = nullptr;
};

Status Invalid(std::string message) { return {Code::kInvalidArgument, std::move(message)}; }

DType BySize(DType of_one_byte, std::int64_t bytes) {
  const auto size = static_cast<std::uint64_t>(bytes);
  if (!std::has_single_bit(size) || size > 8) return DType::kBytes;
  return static_cast<DType>(static_cast<int>(of_one_byte) + std::countr_zero(size));
}

// `format` is in the notation of the struct module.
DType TypeOfFormat(std::string_view format, std::int64_t bytes) {
  if (format.find_first_of("@=<") == 0) format.remove_prefix(1);
  if (format == "Zf") return DType::kComplex64;
  if (format == "Zd") return DType::kComplex128;
  if (format.size() != 1) return DType::kBytes;
  if (format.find_first_of("bhilqn") == 0) return BySize(DType::kInt8, bytes);
  if (format.find_first_of("BHILQN") == 0) return BySize(DType::kUInt8, bytes);
  switch (format[0]) {
    case '?':
      return DType::kBool;
    case 'e':
      return DType::kFloat16;
    case 'f':
      return DType::kFloat32;
    case 'd':
      return DType::kFloat64;
    default:
      return DType::kBytes;
  }
}

DType TypeOfDlpack(nb::dlpack::dtype type) {
  using Kind = nb::dlpack::dtype_code;
  if (type.lanes != 1) return DType::kBytes;
  const auto sized = [&](int bits, DType dtype) {
    return type.bits == bits ? dtype : DType::kBytes;
  };
  switch (static_cast<Kind>(type.code)) {
    case Kind::Int:
      return BySize(DType::kInt8, type.bits / 8);
    case Kind::UInt:
      return BySize(DType::kUInt8, type.bits / 8);
    case Kind::Bool:
      return sized(8, DType::kBool);
    case Kind::Bfloat:
      return sized(16, DType::kBFloat16);
    case Kind::Complex:
      return type.bits == 64 ? DType::kComplex64 : sized(128, DType::kComplex128);
    case Kind::Float:
      if (type.bits == 16) return DType::kFloat16;
      return type.bits == 32 ? DType::kFloat32 : sized(64, DType::kFloat64);
    default:
      return DType::kBytes;
  }
}

bool ReadBuffer(nb::handle array, Hold& hold, Layout& layout) {
  PyBuffer_Release(&hold.buffer);
  if (PyObject_CheckBuffer(array.ptr()) == 0) return false;
  Py_buffer& view = hold.buffer;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    view = {};
    return false;
  }
  const std::string_view format = view.format == nullptr ? "B" : view.format;
  const auto axes = static_cast<std::size_t>(view.ndim);
  layout = {.data = view.buf,
            .shape = Dims(std::span(view.shape, axes)),
            .strides = Dims(std::span(view.strides, view.strides == nullptr ? 0 : axes)),
            .item_bytes = view.itemsize,
            .dtype = TypeOfFormat(format, view.itemsize),
            .read_only = view.readonly != 0};
  if (layout.dtype == DType::kBytes) layout.type_name = fmt::format("\"{}\"", format);
  return true;
}

Status ReadDlpack(nb::handle array, Hold& hold, Layout& layout) {
  nb::ndarray<> writable;
  if (nb::try_cast(array, writable, false)) {
    hold.dlpack = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(array, hold.dlpack, false)) {
    return Invalid(fmt::format("expected an array with the buffer protocol or DLPack, but got {}",
                               Py_TYPE(array.ptr())->tp_name));
  }
  const nb::ndarray<nb::ro>& view = hold.dlpack;
  const nb::dlpack::dtype type = view.dtype();
  const bool on_gpu = view.device_type() == nb::device::cuda::value;
  if (!on_gpu && view.device_type() != nb::device::cpu::value) {
    return Invalid("the array is neither on the CPU nor on CUDA");
  }
  if (type.bits * type.lanes % 8 != 0) return Invalid("the array's elements are not whole bytes");
  layout = {.data = const_cast<void*>(view.data()),
            .item_bytes = type.bits * type.lanes / 8,
            .dtype = TypeOfDlpack(type),
            .read_only = !writable.is_valid()};
  if (on_gpu) {
    const Result<Accelerator*> gpu = OpenGpu(view.device_id());
    if (!gpu.ok()) return Invalid(std::string(gpu.status().message()));
    layout.gpu = *gpu;
    layout.stream =
        PyLong_AsVoidPtr(nb::module_::import_("plait._arrays").attr("stream_of")(array).ptr());
  }
  for (std::size_t axis = 0; axis < view.ndim(); ++axis) {
    layout.shape.push_back(static_cast<std::int64_t>(view.shape(axis)));
    layout.strides.push_back(view.stride(axis) * layout.item_bytes);
  }
  if (layout.dtype == DType::kBytes) {
    layout.type_name = fmt::format("DLPack type {} of {} bits", type.code, type.bits * type.lanes);
  }
  return {};
}

// A producer may export a copy, and need not say so. Two copies cannot share an address.
bool ExportsCopies(nb::handle array, const nb::ndarray<nb::ro>& first) {
  nb::ndarray<nb::ro> second;
  return first.size() > 0 && nb::try_cast(array, second, false) && second.data() != first.data();
}

// For all but the plain buffers, which must be quick.
Status ReadAdapted(nb::handle array, Use use, Hold& hold, Layout& layout) {
  static const nb::handle kAdapt =
      nb::object(nb::module_::import_("plait._arrays").attr("adapt")).release();
  try {
    const nb::object adapted = kAdapt(array);
    const nb::object view = adapted[0];
    if (!ReadBuffer(view, hold, layout)) {
      PLAIT_RETURN_IF_ERROR(ReadDlpack(view, hold, layout));
      // What has been adapted is a view by construction.
      if (use == Use::kWritten && view.is(array) && ExportsCopies(view, hold.dlpack)) {
        return Invalid(
            fmt::format("the {} exports a copy through DLPack, so it would never get what the call "
                        "writes: pass "
                        "an array that shares its memory",
                        Py_TYPE(array.ptr())->tp_name));
      }
    }
    if (const nb::object name = adapted[1]; !name.is_none()) {
      const auto text = nb::cast<std::string>(name);
      layout.dtype = text == "bfloat16" ? DType::kBFloat16 : DType::kBytes;
      layout.type_name = layout.dtype == DType::kBytes ? text : "";
    }
  } catch (nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return Invalid(nb::str(error.value()).c_str());
  }
  return {};
}

}  // namespace

Result<Tensor> ViewArray(nb::handle array, Use use) {
  const std::shared_ptr<Hold> hold(new Hold, Drop);
  Layout layout;
  if (!ReadBuffer(array, *hold, layout) || layout.dtype == DType::kBytes) {
    PLAIT_RETURN_IF_ERROR(ReadAdapted(array, use, *hold, layout));
  }
  if (layout.dtype == DType::kBytes) {
    if (layout.strides.size() == layout.shape.size()) layout.strides.push_back(1);
    layout.shape.push_back(layout.item_bytes);
  }
  Tensor tensor(layout.data, layout.dtype, std::move(layout.shape), std::move(layout.strides),
                hold);
  tensor.set_accelerator(layout.gpu, layout.stream);
  if (layout.read_only) tensor.set_read_only();
  if (!layout.type_name.empty()) tensor.set_type_name(std::move(layout.type_name));
  return tensor;
}

void ReleaseArrays() {
  if (dropped.load(std::memory_order_relaxed) == nullptr) return;
  for (Hold* hold = dropped.exchange(nullptr, std::memory_order_acquire); hold != nullptr;) {
    delete std::exchange(hold, hold->next);
  }
}

}  // namespace plait::python
