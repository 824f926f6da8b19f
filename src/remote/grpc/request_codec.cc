#include <cstring>

#include "remote/grpc/codec.h"
#include "tensor/shape.h"

namespace plait::rpc {
namespace {

using WireAttributes = google::protobuf::RepeatedPtrField<v1::Attribute>;
using WireInputs = google::protobuf::RepeatedPtrField<v1::Input>;

void Put(const Value& value, v1::Tensor& wire) {
  wire.set_dtype(static_cast<v1::DType>(value->dtype()));
  wire.mutable_shape()->Add(value->shape().begin(), value->shape().end());
  wire.set_data(value->data(), value->bytes());
}

Result<Value> Take(const v1::Tensor& wire) {
  return DecodeValue(wire.dtype(), DimsOf(wire.shape()), wire.data());
}

void Put(eager::HandleId handle, v1::Handle& wire) {
  wire.set_item(handle.item);
  wire.set_output(handle.output);
}

eager::HandleId Take(const v1::Handle& wire) { return {wire.item(), wire.output()}; }

void Put(const Attributes& attributes, WireAttributes& wire) {
  for (const auto& [name, value] : attributes.entries()) {
    v1::Attribute& out = *wire.Add();
    out.set_name(name);
    if (const auto* whole = std::get_if<std::int64_t>(&value)) out.set_whole(*whole);
    if (const auto* real = std::get_if<double>(&value)) out.set_real(*real);
    if (const auto* flag = std::get_if<bool>(&value)) out.set_flag(*flag);
    if (const auto* text = std::get_if<std::string>(&value)) out.set_text(*text);
    if (const auto* dtype = std::get_if<DType>(&value))
      out.set_dtype(static_cast<v1::DType>(*dtype));
    if (const auto* ints = std::get_if<Ints>(&value)) {
      out.mutable_ints()->mutable_values()->Add(ints->begin(), ints->end());
    }
  }
}

Result<Attribute> Take(const v1::Attribute& wire) {
  switch (wire.value_case()) {
    case v1::Attribute::kWhole:
      return Attribute(wire.whole());
    case v1::Attribute::kReal:
      return Attribute(wire.real());
    case v1::Attribute::kFlag:
      return Attribute(wire.flag());
    case v1::Attribute::kText:
      return Attribute(wire.text());
    case v1::Attribute::kInts:
      return Attribute(Ints(wire.ints().values().begin(), wire.ints().values().end()));
    case v1::Attribute::kDtype: {
      PLAIT_TRY(const DType dtype, Decode(wire.dtype()));
      return Attribute(dtype);
    }
    default:
      return Invalid("the attribute \"{}\" has no value", wire.name());
  }
}

Status Take(const WireAttributes& wire, Attributes& attributes) {
  for (const v1::Attribute& attribute : wire) {
    PLAIT_TRY(Attribute value, Take(attribute));
    attributes.Add(attribute.name(), std::move(value));
  }
  return {};
}

void Put(const std::vector<eager::Input>& inputs, WireInputs& wire) {
  for (const eager::Input& input : inputs) {
    v1::Input& out = *wire.Add();
    out.set_item(input.handle.item);
    out.set_output(input.handle.output);
    out.set_access(static_cast<v1::Input::Access>(input.access));
    if (input.constant) Put(input.constant, *out.mutable_constant());
  }
}

Status Take(const WireInputs& wire, std::vector<eager::Input>& inputs) {
  if (wire.size() > kernels::kMostInputs) {
    return Invalid("it has more inputs than the limit of {}", kernels::kMostInputs);
  }
  inputs.reserve(wire.size());
  for (const v1::Input& input : wire) {
    if (!v1::Input::Access_IsValid(input.access()))
      return Invalid("an input has an unknown access");
    eager::Input& out = inputs.emplace_back(eager::Input{
        {input.item(), input.output()}, {}, static_cast<kernels::Access>(input.access())});
    if (!input.has_constant()) continue;
    PLAIT_TRY(out.constant, Take(input.constant()));
  }
  return {};
}

void Put(const graph::Partition& partition, v1::Partition& wire) {
  wire.set_device(partition.device);
  for (const graph::Frame& frame : std::span(partition.graph.frames).subspan(1)) {
    v1::Loop& loop = *wire.add_loops();
    loop.set_parent(frame.parent);
    loop.set_parallel_iterations(frame.parallel_iterations);
  }
  for (const graph::Node& node : partition.graph.nodes) {
    v1::Node& out = *wire.add_nodes();
    out.set_kind(static_cast<v1::Node::Kind>(node.kind));
    if (!node.op.empty()) out.set_op(node.op);
    for (const graph::Edge edge : node.inputs) {
      out.add_inputs(edge.node);
      out.add_inputs(edge.output);
    }
    out.mutable_controls()->Add(node.controls.begin(), node.controls.end());
    out.set_outputs(node.outputs);
    out.set_frame(node.frame);
    out.set_number(node.number);
    out.set_invariant(node.invariant);
    out.set_peer(node.peer);
    out.set_origin(node.origin);
    Put(node.attributes, *out.mutable_attributes());
    if (node.constant) Put(node.constant, *out.mutable_constant());
  }
}

Status Take(const v1::Partition& wire, graph::Partition& partition) {
  if (wire.nodes_size() > graph::kMostNodes) {
    return Invalid("the graph has more nodes than the limit of {}", graph::kMostNodes);
  }
  partition.device = static_cast<int>(wire.device());
  for (const v1::Loop& loop : wire.loops()) {
    partition.graph.frames.push_back(
        {static_cast<int>(loop.parent()), static_cast<int>(loop.parallel_iterations())});
  }
  partition.graph.nodes.reserve(wire.nodes_size());
  for (const v1::Node& node : wire.nodes()) {
    if (!v1::Node::Kind_IsValid(node.kind()) || node.inputs_size() % 2 != 0) {
      return Invalid("node {} has an unknown kind, or half an input", partition.graph.nodes.size());
    }
    graph::Node& out = partition.graph.nodes.emplace_back(
        graph::Node{.kind = static_cast<graph::Kind>(node.kind()),
                    .invariant = node.invariant(),
                    .frame = node.frame(),
                    .outputs = node.outputs(),
                    .number = node.number(),
                    .origin = node.origin(),
                    .peer = node.peer(),
                    .controls = {node.controls().begin(), node.controls().end()},
                    .op = node.op()});
    out.inputs.reserve(node.inputs_size() / 2);
    for (int i = 0; i < node.inputs_size(); i += 2) {
      out.inputs.push_back({node.inputs(i), node.inputs(i + 1)});
    }
    PLAIT_RETURN_IF_ERROR(Take(node.attributes(), out.attributes));
    if (!node.has_constant()) continue;
    PLAIT_TRY(out.constant, Take(node.constant()));
  }
  return {};
}

struct BodyEncoder {
  void operator()(const eager::Release& release) const {
    Put(release.handle, *wire.mutable_release());
  }
  void operator()(const eager::Cancel& cancel) const { wire.set_cancel(cancel.item); }
  void operator()(const eager::Upload& upload) const { Put(upload.value, *wire.mutable_upload()); }
  void operator()(const eager::Receive& receive) const { wire.set_receive(receive.from); }
  void operator()(const eager::Wait& /*empty*/) const { wire.mutable_wait(); }
  void operator()(const eager::Report& /*empty*/) const { wire.mutable_report(); }
  void operator()(const eager::Malformed& /*never sent*/) const {}

  void operator()(const eager::RunOp& run) const {
    v1::RunOp& out = *wire.mutable_run();
    out.set_op(run.op);
    out.set_seed(run.seed);
    Put(run.inputs, *out.mutable_inputs());
    Put(run.attributes, *out.mutable_attributes());
  }
  void operator()(const eager::Fetch& fetch) const {
    Put(fetch.handle, *wire.mutable_fetch()->mutable_handle());
    wire.mutable_fetch()->set_most_bytes(fetch.most_bytes);
  }
  void operator()(const eager::Send& send) const {
    Put(send.handle, *wire.mutable_send()->mutable_handle());
    wire.mutable_send()->set_to(send.to);
  }
  void operator()(const eager::Register& function) const {
    v1::Define& out = *wire.mutable_define();
    for (const graph::Partition& partition : function.partitions)
      Put(partition, *out.add_partitions());
  }
  void operator()(const eager::RunFunction& call) const {
    v1::Call& out = *wire.mutable_call();
    out.set_function(call.function);
    out.set_seed(call.seed);
    out.set_stateful(call.stateful);
    out.set_record(call.record);
    Put(call.arguments, *out.mutable_arguments());
  }
  void operator()(const eager::View& view) const {
    v1::View& out = *wire.mutable_view();
    out.set_id(view.id);
    for (const rendezvous::Endpoint& member : view.members) Encode(member, *out.add_members());
  }

  v1::Item& wire;
};

Status TakeBody(const v1::Item& wire, eager::Item& item) {
  auto& body = item.body;
  switch (wire.body_case()) {
    case v1::Item::kRun: {
      auto& run = body.emplace<eager::RunOp>(
          eager::RunOp{.op = wire.run().op(), .seed = wire.run().seed()});
      PLAIT_RETURN_IF_ERROR(Take(wire.run().inputs(), run.inputs));
      return Take(wire.run().attributes(), run.attributes);
    }
    case v1::Item::kCall: {
      const v1::Call& call = wire.call();
      body = eager::RunFunction{call.function(), {}, call.seed(), call.stateful(), call.record()};
      return Take(call.arguments(), std::get<eager::RunFunction>(body).arguments);
    }
    case v1::Item::kUpload: {
      PLAIT_TRY(body.emplace<eager::Upload>().value, Take(wire.upload()));
      return {};
    }
    case v1::Item::kDefine: {
      auto& partitions = body.emplace<eager::Register>().partitions;
      if (wire.define().partitions_size() > eager::kMostDevices) {
        return Invalid("a function has more partitions than the limit of {}", eager::kMostDevices);
      }
      for (const v1::Partition& partition : wire.define().partitions()) {
        PLAIT_RETURN_IF_ERROR(Take(partition, partitions.emplace_back()));
      }
      return {};
    }
    case v1::Item::kView: {
      auto& view = body.emplace<eager::View>(eager::View{wire.view().id()});
      for (const v1::Endpoint& member : wire.view().members())
        view.members.push_back(Decode(member));
      return {};
    }
    case v1::Item::kFetch:
      body = eager::Fetch{Take(wire.fetch().handle()), wire.fetch().most_bytes()};
      return {};
    case v1::Item::kRelease:
      body = eager::Release{Take(wire.release())};
      return {};
    case v1::Item::kCancel:
      body = eager::Cancel{wire.cancel()};
      return {};
    case v1::Item::kSend:
      body = eager::Send{Take(wire.send().handle()), wire.send().to()};
      return {};
    case v1::Item::kReceive:
      body = eager::Receive{wire.receive()};
      return {};
    case v1::Item::kWait:
      body = eager::Wait();
      return {};
    case v1::Item::kReport:
      body = eager::Report();
      return {};
    default:
      return Invalid("the item has no body that this worker knows");
  }
}

}  // namespace

Result<DType> Decode(v1::DType dtype) {
  if (dtype > 0 && dtype < kDTypeCount) return static_cast<DType>(dtype);
  return Invalid("there is no element type number {}", static_cast<int>(dtype));
}

Result<Value> DecodeValue(v1::DType wire_type, const Dims& shape, const std::string& data) {
  PLAIT_TRY(const DType dtype, Decode(wire_type));
  PLAIT_TRY(const std::size_t count, CountElements(dtype, shape));
  if (count * SizeOf(dtype) != data.size()) {
    return Invalid("a tensor of {} {} has {} bytes, not {}", Name(dtype), shape.ToString(),
                   count * SizeOf(dtype), data.size());
  }
  PLAIT_TRY(Value value, Value::Allocate(nullptr, dtype, shape));
  std::memcpy(value->data(), data.data(), data.size());
  return value;
}

void Encode(const rendezvous::Endpoint& endpoint, v1::Endpoint& wire) {
  wire.set_incarnation(endpoint.incarnation);
  wire.set_host_id(endpoint.host_id);
  wire.set_unix_address(endpoint.unix_address);
  wire.set_tcp_address(endpoint.tcp_address);
  wire.set_given_address(endpoint.given_address);
  wire.set_without_token(endpoint.without_token);
}

rendezvous::Endpoint Decode(const v1::Endpoint& wire) {
  return {wire.incarnation(), wire.host_id(),       wire.unix_address(),
          wire.tcp_address(), wire.given_address(), wire.without_token()};
}

void Encode(const eager::Request& request, v1::Request& wire) {
  if (request.opening) {
    v1::Open& open = *wire.mutable_open();
    open.set_version(request.opening->version);
    open.set_context(request.opening->context);
    open.set_view(request.opening->view);
    open.set_lease_seconds(Seconds(request.opening->lease));
    open.set_incarnation(request.opening->client);
  }
  wire.mutable_items()->Reserve(static_cast<int>(request.items.size()));
  for (const eager::Item& item : request.items) {
    v1::Item& out = *wire.add_items();
    out.set_id(item.id);
    out.set_device(item.device);
    out.set_outputs(item.outputs);
    out.set_peek(item.peek);
    std::visit(BodyEncoder{out}, item.body);
  }
}

eager::Request Decode(const v1::Request& wire) {
  eager::Request request;
  if (wire.has_open()) {
    const v1::Open& open = wire.open();
    const double lease = open.lease_seconds() > 0 ? std::clamp(open.lease_seconds(), 0.1, 1e9) : 0;
    request.opening = {open.version(), open.context(), open.view(),
                       std::chrono::duration_cast<Duration>(std::chrono::duration<double>(lease)),
                       open.incarnation()};
  }
  // One more than the limit is enough to have the request refused.
  request.items.resize(std::min<std::size_t>(wire.items_size(), eager::kWindowItems + 1));
  for (int i = 0; eager::Item & item : request.items) {
    const v1::Item& in = wire.items(i++);
    item.id = in.id();
    item.device = static_cast<int>(in.device());
    item.outputs = in.outputs();
    item.peek = in.peek();
    if (Status status = TakeBody(in, item); !status.ok())
      item.body = eager::Malformed{std::move(status)};
  }
  return request;
}

}  // namespace plait::rpc
