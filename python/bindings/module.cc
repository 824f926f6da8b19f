// plait._core. The public classes in plait/ wrap these functions, and document them.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "agent.h"
#include "arguments.h"
#include "arrays.h"
#include "base/number.h"
#include "calls.h"
#include "remote.h"

namespace plait::python {
namespace {

namespace nb = nanobind;
using nb::handle;
using enum Use;

Status StatusOf(const Status& status) { return status; }
Status StatusOf(const Result<int>& result) { return result.status(); }

// A call that could not even be made raises here, where the mistake is.
template <typename T>
Future<T> Started(const Future<T>& future) {
  const Status status = future.ready() ? StatusOf(future.Wait()) : Status();
  Check(status.code() == Code::kInvalidArgument ? status : Status());
  return future;
}

// One collective. What all of them take comes in a tuple: key, timeout, algorithm and wait.
class Invocation : public Arguments {
 public:
  Invocation(const Group& group, std::string_view name, const nb::tuple& how)
      : group_(group), name_(name), wait_(nb::cast<bool>(nb::bool_(how[3]))) {
    ReadOptions(how[0], how[1], how[2]);
  }

  // Makes the call in the form that was asked for, or refuses it.
  template <typename... Parameters, typename... Values>
  std::optional<Future<>> Make(Status (Group::*block)(Parameters...) const,
                               Future<> (Group::*start)(Parameters...) const,
                               const Values&... values) {
    if (!error().ok())
      Check(Unlocked([&] { return group_.Refuse(name_, error(), options().key); }));
    if (!wait_) return Started(Unlocked([&] { return (group_.*start)(values..., options()); }));
    Check(Unlocked([&] { return (group_.*block)(values..., options()); }));
    return std::nullopt;
  }

 private:
  const Group& group_;
  const std::string_view name_;
  const bool wait_;
};

using How = const nb::tuple&;

auto AllReduce(const Group& group, handle x, handle op, handle subdivisions, handle compress,
               handle residual, How how) {
  Invocation call(group, "all_reduce", how);
  call.ReadSubdivisions(subdivisions);
  call.ReadCompression(compress, residual);
  return call.Make<const Tensor&, ReduceOp, const CallOptions&>(
      &Group::AllReduce, &Group::AllReduceAsync, call.Array(x, kWritten), call.Operator(op));
}

auto Reduce(const Group& group, handle x, handle root, handle op, How how) {
  Invocation call(group, "reduce", how);
  const int to = call.Integer("the root", root);
  return call.Make(&Group::Reduce, &Group::ReduceAsync,
                   call.Array(x, to == group.rank() ? kWritten : kRead), to, call.Operator(op));
}

auto ReduceScatter(const Group& group, handle x, handle splits, handle out, handle op,
                   handle compress, How how) {
  Invocation call(group, "reduce_scatter", how);
  call.ReadCompression(compress);
  const Parts input = call.Cut(x, splits, group.size());
  return call.Make(&Group::ReduceScatter, &Group::ReduceScatterAsync, input,
                   call.Array(out, kWritten), call.Operator(op));
}

auto Broadcast(const Group& group, handle x, handle root, How how) {
  Invocation call(group, "broadcast", how);
  const int from = call.Integer("the root", root);
  return call.Make(&Group::Broadcast, &Group::BroadcastAsync,
                   call.Array(x, from == group.rank() ? kRead : kWritten), from);
}

auto AllGather(const Group& group, handle x, handle out, handle splits, How how) {
  Invocation call(group, "all_gather", how);
  const Tensor input = call.Array(x);
  return call.Make(&Group::AllGather, &Group::AllGatherAsync, input,
                   call.Cut(out, splits, group.size(), kWritten));
}

auto Gather(const Group& group, handle x, handle out, handle splits, handle root, How how) {
  Invocation call(group, "gather", how);
  const int to = call.Integer("the root", root);
  const Tensor input = call.Array(x);
  return call.Make(&Group::Gather, &Group::GatherAsync, input,
                   to == group.rank() ? call.Cut(out, splits, group.size(), kWritten) : Parts(),
                   to);
}

auto Scatter(const Group& group, handle x, handle splits, handle out, handle root, How how) {
  Invocation call(group, "scatter", how);
  const int from = call.Integer("the root", root);
  const Parts input = from == group.rank() ? call.Cut(x, splits, group.size()) : Parts();
  return call.Make(&Group::Scatter, &Group::ScatterAsync, input, call.Array(out, kWritten), from);
}

auto AllToAll(const Group& group, handle x, handle splits, handle out, handle out_splits, How how) {
  Invocation call(group, "all_to_all", how);
  const Parts input = call.Cut(x, splits, group.size());
  return call.Make(&Group::AllToAll, &Group::AllToAllAsync, input,
                   call.Cut(out, out_splits, group.size(), kWritten));
}

auto Barrier(const Group& group, How how) {
  return Invocation(group, "barrier", how).Make(&Group::Barrier, &Group::BarrierAsync);
}

// What a send and a receive have in common.
struct Transfer : Arguments {
  Transfer(handle x, Use use, handle peer, handle given_tag, handle timeout)
      : tensor(Array(x, use)),
        rank(peer.is_none() ? kAnySource : Integer("the other rank", peer)),
        tag(Integer("the tag", given_tag)) {
    ReadOptions(nb::none(), timeout, nb::none());
    Check(error());
  }

  const Tensor tensor;
  const int rank;
  const int tag;
};

std::optional<Future<>> Send(const Group& group, handle x, handle to, handle tag, handle timeout,
                             bool wait) {
  const Transfer it(x, kRead, to, tag, timeout);
  if (!wait)
    return Started(
        Unlocked([&] { return group.SendAsync(it.tensor, it.rank, it.tag, it.options()); }));
  Check(Unlocked([&] { return group.Send(it.tensor, it.rank, it.tag, it.options()); }));
  return std::nullopt;
}

std::variant<int, Future<int>> Recv(const Group& group, handle x, handle source, handle tag,
                                    handle timeout, bool wait) {
  const Transfer it(x, kWritten, source, tag, timeout);
  if (!wait)
    return Started(
        Unlocked([&] { return group.RecvAsync(it.tensor, it.rank, it.tag, it.options()); }));
  return Checked(Unlocked([&] { return group.Recv(it.tensor, it.rank, it.tag, it.options()); }));
}

std::optional<Group> Split(const Group& group, handle color, handle order) {
  Arguments in;
  const int wish = color.is_none() ? -1 : in.Integer("the color", color);
  const int place = in.Integer("the order", order);
  if (!in.error().ok()) Check(Unlocked([&] { return group.Refuse("split", in.error()); }));
  Result<std::optional<Group>> split = Unlocked([&] { return group.Split(wish, place); });
  Check(split.status());
  return *std::move(split);
}

Group Shrink(const Group& group, handle timeout) {
  Arguments in;
  in.ReadOptions(nb::none(), timeout, nb::none());
  Check(in.error());
  Result<Group> shrunk = Unlocked([&] { return group.Shrink(in.options()); });
  Check(shrunk.status());
  return *std::move(shrunk);
}

// Gives nothing if the group is the same.
std::optional<Group> Grow(const Group& group, handle timeout) {
  Arguments in;
  in.ReadOptions(nb::none(), timeout, nb::none());
  if (!in.error().ok()) Check(Unlocked([&] { return group.Refuse("grow", in.error()); }));
  Group grown = Checked(Unlocked([&] { return group.Grow(in.options()); }));
  return grown == group ? std::nullopt : std::optional(std::move(grown));
}

void Refuse(const Group& group, std::string_view name, std::string cause, std::string_view key) {
  const Status error(Code::kInvalidArgument, std::move(cause));
  Check(Unlocked([&] { return group.Refuse(name, error, key); }));
}

template <typename T>
bool Wait(const Future<T>& future, handle timeout) {
  Arguments in;
  const Duration limit = timeout.is_none() ? Duration::max() : in.Seconds("the timeout", timeout);
  Check(in.error());
  if (Unlocked([&] { return Await(future, limit); }) == Waited::kTimedOut) return false;
  Check(StatusOf(future.Wait()));
  return true;
}

std::vector<Group> StartUp(handle devices, handle timeout) {
  Arguments in;
  const int count = in.Integer("devices", devices);
  const InitOptions options = {.timeout = in.Seconds("the timeout", timeout),
                               .interrupted = Joining::GroupInterrupted};
  Check(in.error());
  const Joining joining;
  Result<std::vector<Group>> groups = Unlocked([&] { return InitDevices(count, options); });
  Check(groups.status());
  return *std::move(groups);
}

Group JoinJob(handle address, handle timeout) {
  Arguments in;
  const std::string_view addresses = address.is_none() ? "" : in.Text("the address", address);
  const InitOptions options = {.timeout = in.Seconds("the timeout", timeout),
                               .interrupted = Joining::GroupInterrupted};
  Check(in.error());
  const Joining joining;
  return Checked(Unlocked([&] { return Join(addresses, options); }));
}

double ReadSeconds(const char* what, handle time) {
  Arguments in;
  const Duration duration = in.Seconds(what, time);
  Check(in.error());
  return std::chrono::duration<double>(duration).count();
}

nb::ndarray<nb::numpy, std::uint8_t> MappedBytes(std::int64_t bytes) {
  const Result<Tensor> tensor = Tensor::Empty(DType::kUInt8, {bytes});
  Check(tensor.status());
  const nb::capsule owner(new Tensor(*tensor),
                          [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  return {tensor->data(), {tensor->bytes()}, owner};
}

template <typename T>
nb::class_<Future<T>> BindFuture(nb::module_& module, const char* name) {
  nb::class_<Future<T>> future(module, name);
  Bind(future, "wait", Wait<T>);
  future.def("ready", [](const Future<T>& self) {
    // A thread that polls may have the only core, so each poll does a little of the work.
    const bool ready = self.ready() || Unlocked([&] { return self.WaitFor({}); });
    ReleaseArrays();
    return ready;
  });
  future.def("cancel", [](const Future<T>& self) { Unlocked([&] { self.Cancel(); }); });
  return future;
}

}  // namespace

NB_MODULE(_core, module) {
  // Daemon threads and frames in tracebacks keep objects to the end, which is no leak.
  nb::set_leak_warnings(false);
  module.attr("version") = Version();
  module.def("init", StartUp, nb::arg().none(), nb::arg().none());
  module.def("join", JoinJob, nb::arg().none(), nb::arg().none());
  module.def("mapped_bytes", MappedBytes);
  module.def("seconds", ReadSeconds, nb::arg(), nb::arg().none());
  module.def("parse_bytes", ParseBytes);
  BindCluster(module);
  BindBuilder(module);
  BindAgent(module);

  BindFuture<void>(module, "Future");
  BindFuture<int>(module, "Receive").def("source", [](const Future<int>& self) {
    Wait(self, nb::none());
    return *self.Wait();
  });

  nb::class_<Group> group(module, "Group");
  group.def_prop_ro("rank", &Group::rank).def_prop_ro("size", &Group::size);
  group.def_prop_ro("name", &Group::name).def_prop_ro("global_ranks", &Group::global_ranks);
  Bind(group, "all_reduce", AllReduce);
  Bind(group, "broadcast", Broadcast);
  Bind(group, "all_gather", AllGather);
  Bind(group, "reduce", Reduce);
  Bind(group, "reduce_scatter", ReduceScatter);
  Bind(group, "gather", Gather);
  Bind(group, "scatter", Scatter);
  Bind(group, "all_to_all", AllToAll);
  Bind(group, "barrier", Barrier);
  Bind(group, "send", Send);
  Bind(group, "recv", Recv);
  Bind(group, "split", Split);
  Bind(group, "shrink", Shrink);
  Bind(group, "grow", Grow);
  group.def_prop_ro("newcomers", &Group::newcomers);
  group.def("address",
            [](const Group& self) { return Checked(Unlocked([&] { return self.address(); })); });
  group.def("refuse", Refuse);
  group.def("abort", [](const Group& self, std::string_view reason) {
    Unlocked([&] { self.Abort(reason); });
  });
  group.def("close", [](const Group& self, std::string_view reason, bool finish_sends) {
    Unlocked([&] { self.Close(reason, finish_sends); });
    Check({});
  });
}

}  // namespace plait::python
