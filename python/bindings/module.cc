// plait._core. The public classes in plait/ wrap these functions, and document them.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "../../torch/interpreter.h"
#include "arguments.h"
#include "arrays.h"

namespace plait::python {
namespace {

namespace nb = nanobind;
using nb::handle;

// An exception from a signal handler goes before the cancellation that it caused.
void Check(const Status& status) {
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  ReleaseArrays();
  if (status.ok()) return;
  nb::module_::import_("plait._errors")
      .attr("raise_error")(
          Name(status.code()), nb::bytes(status.message().data(), status.message().size()),
          std::vector<int>(status.ranks().begin(), status.ranks().end()), status.derived());
}

template <typename Work>
auto Unlocked(Work work) {
  const WithoutGil released;
  return work();
}

// Makes one call in the form that `wait` asks for, or refuses it.
template <typename Block, typename Start>
std::optional<Future<>> Invoke(const Group& group, std::string_view name,
                               const Arguments& arguments, bool wait, Block block, Start start) {
  if (!arguments.error().ok()) {
    Check(Unlocked([&] { return group.Refuse(name, arguments.error(), arguments.options().key); }));
  }
  if (wait) {
    Check(Unlocked(block));
    return std::nullopt;
  }
  Future<> future = Unlocked(start);
  // A call that could not even be made raises here, where the mistake is.
  const bool invalid = future.ready() && future.Wait().code() == Code::kInvalidArgument;
  Check(invalid ? future.Wait() : Status());
  return future;
}

auto AllReduce(const Group& group, handle array, handle op, handle subdivisions, handle key,
               handle timeout, handle algorithm, bool wait) {
  Arguments in;
  in.ReadOptions(key, timeout, algorithm);
  in.ReadSubdivisions(subdivisions);
  const Tensor x = in.Array(array);
  const ReduceOp how = in.Operator(op);
  return Invoke(
      group, "all_reduce", in, wait, [&] { return group.AllReduce(x, how, in.options()); },
      [&] { return group.AllReduceAsync(x, how, in.options()); });
}

auto Broadcast(const Group& group, handle array, handle root, handle key, handle timeout,
               handle algorithm, bool wait) {
  Arguments in;
  in.ReadOptions(key, timeout, algorithm);
  const Tensor x = in.Array(array);
  const int from = in.Integer("the root", root);
  return Invoke(
      group, "broadcast", in, wait, [&] { return group.Broadcast(x, from, in.options()); },
      [&] { return group.BroadcastAsync(x, from, in.options()); });
}

auto AllGather(const Group& group, handle input, handle output, handle key, handle timeout,
               handle algorithm, bool wait) {
  Arguments in;
  in.ReadOptions(key, timeout, algorithm);
  const Tensor x = in.Array(input);
  const Tensor y = in.Array(output);
  return Invoke(
      group, "all_gather", in, wait, [&] { return group.AllGather(x, y, in.options()); },
      [&] { return group.AllGatherAsync(x, y, in.options()); });
}

auto Barrier(const Group& group, handle key, handle timeout, bool wait) {
  Arguments in;
  in.ReadOptions(key, timeout, nb::none());
  return Invoke(
      group, "barrier", in, wait, [&] { return group.Barrier(in.options()); },
      [&] { return group.BarrierAsync(in.options()); });
}

void Refuse(const Group& group, std::string_view name, std::string cause, std::string_view key) {
  const Status error(Code::kInvalidArgument, std::move(cause));
  Check(Unlocked([&] { return group.Refuse(name, error, key); }));
}

bool Wait(const Future<>& future, handle timeout) {
  Arguments in;
  const Duration limit = timeout.is_none() ? Duration::max() : in.Seconds("the timeout", timeout);
  Check(in.error());
  if (Unlocked([&] { return Await(future, limit); }) == Waited::kTimedOut) return false;
  Check(future.Wait());
  return true;
}

std::vector<Group> Join(handle devices, handle timeout) {
  Arguments in;
  const int count = in.Integer("devices", devices);
  const InitOptions options = {.timeout = in.Seconds("the timeout", timeout),
                               .interrupted = Interrupted};
  Check(in.error());
  Result<std::vector<Group>> groups = Unlocked([&] { return InitDevices(count, options); });
  Check(groups.status());
  return *std::move(groups);
}

nb::ndarray<nb::numpy, std::uint8_t> MappedBytes(std::int64_t bytes) {
  const Result<Tensor> tensor = Tensor::Empty(DType::kUInt8, {bytes});
  Check(tensor.status());
  const nb::capsule owner(new Tensor(*tensor),
                          [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  return {tensor->data(), {tensor->bytes()}, owner};
}

// Binds a method whose arguments may all be None.
template <typename Result, typename Self, typename... Rest>
void Bind(nb::class_<Self>& type, const char* name, Result (*method)(const Self&, Rest...)) {
  type.def(name, method, ((void)sizeof(Rest), nb::arg().none())...);
}

}  // namespace

NB_MODULE(_core, module) {
  // Daemon threads and frames in tracebacks keep objects to the end, which is no leak.
  nb::set_leak_warnings(false);
  module.attr("version") = Version();
  module.def("join", Join, nb::arg().none(), nb::arg().none());
  module.def("mapped_bytes", MappedBytes);

  nb::class_<Future<>> future(module, "Future");
  Bind(future, "wait", Wait);
  future.def("ready", [](const Future<>& self) {
    const bool ready = self.ready();
    ReleaseArrays();
    return ready;
  });
  future.def("cancel", [](const Future<>& self) { Unlocked([&] { self.Cancel(); }); });

  nb::class_<Group> group(module, "Group");
  group.def_prop_ro("rank", &Group::rank).def_prop_ro("size", &Group::size);
  group.def_prop_ro("name", &Group::name);
  Bind(group, "all_reduce", AllReduce);
  Bind(group, "broadcast", Broadcast);
  Bind(group, "all_gather", AllGather);
  Bind(group, "barrier", Barrier);
  group.def("refuse", Refuse);
  group.def("abort", [](const Group& self, std::string_view reason) {
    Unlocked([&] { self.Abort(reason); });
  });
  group.def("close", [](const Group& self, std::string_view reason) {
    Unlocked([&] { self.Close(reason); });
    ReleaseArrays();
  });
}

}  // namespace plait::python
