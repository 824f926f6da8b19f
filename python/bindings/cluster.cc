// Clusters and handles. Every call that can wait, or copy much, lets go of the GIL.

#include <dlfcn.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "arguments.h"
#include "base/wording.h"
#include "kernels/aten.h"
#include "remote.h"
#include "remote/grpc/entry.h"
#include "tensor/device_name.h"

namespace plait::python {
namespace {

namespace nb = nanobind;
using nb::handle;

int Integer(const char* what, handle number) {
  Arguments in;
  const int value = in.Integer(what, number);
  Check(in.error());
  return value;
}

// It brings protobuf with it, which must not meet TensorFlow's unless it is really needed.
const rpc::EntryPoints& Rpc() {
  void* library = dlopen(PLAIT_RPC_LIBRARY, RTLD_NOW | RTLD_LOCAL);
  void* entry = library == nullptr ? nullptr : dlsym(library, rpc::kEntryPoints);
  if (entry == nullptr)
    Check({Code::kFailedPrecondition, fmt::format("cannot load gRPC: {}", dlerror())});
  return *static_cast<const rpc::EntryPoints*>(entry);
}

ClusterOptions ReadOptions(handle given) {
  ClusterOptions options = {.connect_timeout = Seconds("the timeout", given["timeout"]),
                            .lease = Seconds("the lease", given["lease"]),
                            .interrupted = Interrupted};
  options.op_timeout = Seconds("op_timeout", given["op_timeout"]).value_or(options.op_timeout);
  if (const nb::object token = given["token"]; !token.is_none()) {
    Arguments in;
    options.token = in.Text("the token", token);
    Check(in.error());
  }
  return options;
}

Cluster ConnectTo(const nb::bytes& cluster, bool is_path, handle given) {
  const std::string text(cluster.c_str(), cluster.size());
  const ClusterSpec spec = Checked(is_path ? ClusterSpec::Read(text) : ClusterSpec::Parse(text));
  const ClusterOptions options = ReadOptions(given);
  const auto connect = Rpc().connect;
  return Checked(Unlocked([&] { return connect(spec, options); }));
}

Cluster Start(const nb::dict& counts, bool in_process, handle workers, handle given) {
  std::map<std::string, int> jobs;
  for (const auto [job, count] : counts) {
    const auto name = nb::cast<std::string>(job);
    jobs[name] =
        Integer(fmt::format("the number of workers in the job \"{}\"", name).c_str(), count);
  }
  const WorkerOptions each = {.devices = Integer("devices", workers["devices"]),
                              .memory_limit = nb::cast<std::size_t>(workers["memory_limit"]),
                              .plugins = nb::cast<std::vector<std::string>>(workers["plugins"]),
                              .gpus = workers["gpus"].is_none()
                                          ? std::nullopt
                                          : std::optional(Integer("gpus", workers["gpus"])),
                              .data_dir = nb::bytes(workers["data_dir"]).c_str()};
  const ClusterOptions options = ReadOptions(given);
  const auto start = in_process ? Cluster::InProcess : Rpc().start_local_cluster;
  return Checked(Unlocked([&] { return start(jobs, each, options); }));
}

std::string Within(handle device, std::string_view outer) {
  Arguments in;
  const std::string_view text = in.Text("the device", device);
  Check(in.error());
  return Checked(DeviceName::Parse(text)).Within(Checked(DeviceName::Parse(outer))).ToString();
}

// Gives nothing if the time passes. Ctrl-C ends the wait too, and like that leaves the op alone.
template <typename Begin>
auto Awaited(handle timeout, Begin begin) {
  const Duration limit = Seconds("the timeout", timeout).value_or(Duration::max());
  auto outcome = Unlocked([&] {
    const auto future = begin();
    const bool ready = AwaitOnly(future, limit) == Waited::kReady;
    return ready ? std::optional(future.Wait()) : std::nullopt;
  });
  Check({});
  return outcome;
}

nb::object Fetch(const Handle& self, handle timeout) {
  auto outcome = Awaited(timeout, [&] { return self.Fetch(); });
  return outcome ? ToNumpy(Checked(*std::move(outcome), "op")) : nb::none();
}

nb::object Shape(const Handle& self, handle timeout) {
  const auto outcome = Awaited(timeout, [&] { return self.Ready(); });
  if (!outcome) return nb::none();
  Check(*outcome, "op");
  return ToPython(Checked(Unlocked([&] { return self.shape(); }), "op"));
}

OpOptions Where(std::string_view device, handle timeout) {
  return {std::string(device), Seconds("the deadline", timeout)};
}

Handle Upload(const Cluster& self, handle array, std::string_view device, handle timeout) {
  const Tensor tensor = Checked(ViewArray(array));
  const OpOptions options = Where(device, timeout);
  return Issued([&](Site site) { return self.Upload(tensor, options, site); });
}

Handles Run(const Cluster& self, std::string_view op, const nb::list& inputs, handle given,
            std::string_view device, handle timeout) {
  const Operands operands = ReadOperands<Handle>(inputs);
  const Attributes attributes = ReadAttributes(given);
  const OpOptions options = Where(device, timeout);
  return Issued([&](Site site) { return self.RunMany(op, operands, attributes, options, site); });
}

// What plait._handle.apply does, for the usual case of handles and floats outside a trace. Python's
// own calls would take as long as all the rest of a small op.
class QuickApply {
 public:
  QuickApply(handle scope, handle type, handle general)
      : scope_(nb::borrow(scope)), type_(nb::borrow(type)), general_(nb::borrow(general)) {}

  nb::object operator()(const nb::str& op, const nb::tuple& inputs, handle attributes) const {
    PyObject* found = nullptr;
    if (PyContextVar_Get(scope_.ptr(), nullptr, &found) != 0) throw nb::python_error();
    const auto scope = nb::steal<nb::tuple>(found);  // The device, the deadline and the trace.
    nb::object cluster;
    Operands operands;
    operands.reserve(inputs.size());
    for (const handle input : inputs) {
      if (PyFloat_CheckExact(input.ptr()) || PyLong_CheckExact(input.ptr())) {
        std::int64_t whole = 0;
        if (!PyFloat_CheckExact(input.ptr()) && !nb::try_cast(input, whole)) break;
        operands.push_back(ReadOperand<Handle>(input));
      } else if (input.type().is(type_)) {
        if (!cluster.is_valid()) cluster = nb::getattr(input, cluster_);
        operands.emplace_back(nb::cast<const Handle&>(nb::getattr(input, native_)));
      }
    }
    if (operands.size() != inputs.size() || !cluster.is_valid() || !scope[2].is_none()) {
      return general_(op, inputs, attributes);
    }
    const auto& self = nb::cast<const Cluster&>(nb::getattr(cluster, native_));
    const Attributes read = ReadAttributes(attributes);
    const OpOptions options = Where(nb::cast<std::string_view>(scope[0]), scope[1]);
    const std::string_view name = op.c_str();
    nb::object made =
        nb::steal(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type_.ptr()), 0));
    if (!made.is_valid()) throw nb::python_error();
    nb::setattr(made, cluster_, cluster);
    nb::setattr(
        made, native_,
        nb::cast(Issued([&](Site site) { return self.Run(name, operands, read, options, site); })));
    return made;
  }

 private:
  const nb::object scope_;
  const nb::object type_;
  const nb::object general_;
  const nb::object cluster_ = nb::steal(PyUnicode_InternFromString("_cluster"));
  const nb::object native_ = nb::steal(PyUnicode_InternFromString("_native"));
};

Handle Copy(const Cluster& self, const Handle& source, std::string_view device, handle timeout) {
  const OpOptions options = Where(device, timeout);
  return Issued([&](Site site) { return self.Copy(source, options, site); });
}

Handles Collect(const Cluster& self, const nb::tuple& given, const Handles& members,
                handle timeout) {
  const CollectiveCall call = ReadCollective(given);
  const std::optional<Duration> limit = Seconds("the deadline", timeout);
  return Issued([&](Site site) { return self.Collect(call, members, limit, site); });
}

template <bool kProfile>
nb::object Call(const Cluster& self, const Function& function, const nb::list& arguments,
                std::string_view device, handle timeout, bool fuse) {
  const Operands operands = ReadOperands<Handle>(arguments);
  const FunctionOptions options = {std::string(device), Seconds("the deadline", timeout), fuse,
                                   kProfile};
  const Called called =
      Issued([&](Site site) { return self.Call(function, operands, options, site); });
  nb::object results = nb::cast(Handles(called.results()));
  if (!kProfile) return results;
  const CallStats stats = Checked(*Awaited(nb::none(), [&] { return called.Done(); }), "op");
  nb::list nodes;
  for (const NodeStats& node : stats.nodes) {
    nodes.append(nb::make_tuple(nb::steal(PyUnicode_DecodeFSDefault(node.node.c_str())),
                                node.device, std::chrono::duration<double>(node.start).count(),
                                std::chrono::duration<double>(node.duration).count(), node.bytes));
  }
  return nb::make_tuple(results, nodes, stats.messages);
}

nb::bytes Explain(const Cluster& self, const Function& function, const nb::list& arguments,
                  std::string_view device, bool fuse, bool graphviz) {
  const Operands operands = ReadOperands<Handle>(arguments);
  const FunctionOptions options = {.device = std::string(device), .fuse = fuse};
  const std::string text =
      Checked(Unlocked([&] { return self.Explain(function, operands, options, graphviz); }), "op");
  return nb::bytes(text.data(), text.size());
}

bool Sync(const Cluster& self, handle timeout) {
  const auto outcome = Awaited(timeout, [&] { return self.Sync(); });
  if (outcome) Check(Unlocked([&] { return self.TakeLostEffect(); }), "op");
  return outcome.has_value();
}

nb::dict Stats(const Cluster& self) {
  nb::dict all;
  for (const auto& [task, stats] : Checked(Unlocked([&] { return self.Stats(); }))) {
    nb::dict row;
    all[task.c_str()] = row;
    row["address"] = stats.address;
    row["host"] = stats.host;
    row["pid"] = stats.pid;
    if (!stats.status.ok()) {
      row["error"] =
          nb::steal(PyUnicode_DecodeFSDefault(std::string(stats.status.message()).c_str()));
      continue;
    }
    row["live_tensors"] = stats.live_tensors;
    row["live_bytes"] = stats.live_bytes;
    row["live_steps"] = stats.live_steps;
    row["live_functions"] = stats.live_functions;
    row["queue_depth"] = stats.queue_depth;
    row["contexts"] = stats.contexts;
    row["messages_sent"] = stats.messages_sent;
    row["memory_limit"] = stats.memory_limit;
    nb::list shared;
    for (const SharedStats& it : stats.shared)
      shared.append(nb::make_tuple(it.name, it.kind, it.device, it.rows, it.bytes));
    row["shared"] = shared;
  }
  return all;
}

void AddWorker(const Cluster& self, const std::string& job, handle task,
               const std::string& address) {
  const int number = Integer("the task", task);
  Check(Unlocked([&] { return self.AddWorker(job, number, address); }));
}

}  // namespace

void BindCluster(nb::module_& module) {
  module.def("within", Within, nb::arg().none(), nb::arg());
  module.def("suggest", [](std::string_view name, const std::vector<std::string_view>& names) {
    return SuggestNearest(name, names);
  });
  module.def("quicken", [](handle scope, handle type, handle general, const nb::dict& operators) {
    // It is never freed, since the interpreter may be gone by then.
    const auto* apply = new QuickApply(scope, type, general);
    for (const auto [method, op] : operators) {
      const auto issue = [apply, name = op.inc_ref()](handle self, handle other) {
        return (*apply)(nb::borrow<nb::str>(name), nb::make_tuple(self, other), nb::none());
      };
      nb::setattr(type, method, nb::cpp_function(issue, nb::is_method(), nb::arg().none()));
    }
    return nb::cpp_function([apply](const nb::str& op, const nb::tuple& inputs,
                                    handle attributes) { return (*apply)(op, inputs, attributes); },
                            nb::arg(), nb::arg(), nb::arg("attributes") = nb::none());
  });
  module.def("connect", ConnectTo);
  module.def("start", Start);
  module.def("set_python", [](const nb::bytes& path) { kernels::SetPython(path.c_str()); });

  nb::class_<Handle> tensor(module, "Handle");
  tensor.def("spec", [](const Handle& self) { return ToPython(self.spec()); });
  tensor.def("device", [](const Handle& self) { return Unlocked([&] { return self.device(); }); });
  tensor.def("ready", [](const Handle& self) { return Unlocked([&] { return self.ready(); }); });
  tensor.def("cancel", [](const Handle& self) { Unlocked([&] { self.Cancel(); }); });
  tensor.def("capsule", [](const Handle& self) { return nb::capsule(&self, "plait.Handle"); });
  tensor.def_static("of_capsule", [](const nb::capsule& handle) {
    return *static_cast<const Handle*>(handle.data("plait.Handle"));
  });
  Bind(tensor, "shape", Shape);
  Bind(tensor, "fetch", Fetch);

  nb::class_<Cluster> cluster(module, "Cluster");
  cluster.def("devices",
              [](const Cluster& self) { return Unlocked([&] { return self.devices(); }); });
  cluster.def("seed",
              [](const Cluster& self, std::uint64_t seed) { Unlocked([&] { self.Seed(seed); }); });
  cluster.def("close", [](const Cluster& self) {
    Unlocked([&] { self.Close(); });
    Check({}, "op");  // Its wait may have been interrupted.
  });
  cluster.def("stats", Stats);
  cluster.def("capsule", [](const Cluster& self) { return nb::capsule(&self, "plait.Cluster"); });
  Bind(cluster, "upload", Upload);
  Bind(cluster, "run", Run);
  Bind(cluster, "copy", Copy);
  Bind(cluster, "collect", Collect);
  Bind(cluster, "call", Call<false>);
  Bind(cluster, "profile", Call<true>);
  Bind(cluster, "explain", Explain);
  Bind(cluster, "sync", Sync);
  Bind(cluster, "add_worker", AddWorker);
  BindSharedState(module, cluster);
}

}  // namespace plait::python
