#include "remote/grpc/codec.h"
#include "tensor/shape.h"

namespace plait::rpc {
namespace {

using WireEntries = google::protobuf::RepeatedPtrField<v1::Entry>;

void Put(const eager::Details& details, v1::Details& wire) {
  if (details.stats) Encode(*details.stats, *wire.mutable_stats());
  wire.set_messages(details.messages);
  wire.set_node(details.node);
  wire.set_device(details.device);
  for (const dataflow::NodeRecord& record : details.records) {
    v1::Record& out = *wire.add_records();
    out.set_origin(record.origin);
    out.set_device(record.device);
    out.set_start_ns(record.start);
    out.set_duration_ns(record.duration);
    out.set_bytes(record.bytes);
  }
}

eager::Details Take(const v1::Details& wire) {
  eager::Details details = {
      .messages = wire.messages(), .node = wire.node(), .device = wire.device()};
  if (wire.has_stats()) details.stats = Decode(wire.stats());
  for (const v1::Record& record : wire.records()) {
    details.records.push_back({record.origin(), static_cast<int>(record.device()),
                               record.start_ns(), record.duration_ns(), record.bytes()});
  }
  return details;
}

void Put(const Status& error, v1::Error& wire) {
  constexpr std::size_t kLongestText = 16 << 10;
  wire.set_code(static_cast<v1::Error::Code>(error.code()));
  wire.set_message(error.message().data(), std::min(error.message().size(), kLongestText));
  wire.set_derived(error.derived());
}

void Put(const std::vector<eager::Entry>& entries, WireEntries& wire, std::size_t& room) {
  wire.Reserve(static_cast<int>(entries.size()));
  for (const eager::Entry& entry : entries) {
    v1::Entry& out = *wire.Add();
    out.set_id(entry.id);
    out.set_pending(entry.pending);
    if (!entry.error.ok()) Put(entry.error, *out.mutable_error());
    if (entry.details) Put(*entry.details, *out.mutable_details());
    for (const eager::Output& output : entry.outputs) {
      v1::Output& made = *out.add_outputs();
      made.set_dtype(static_cast<v1::DType>(output.dtype));
      made.set_device(output.device);
      made.mutable_shape()->Add(output.shape.begin(), output.shape.end());
      if (!output.value) continue;
      if (output.value->bytes() > room) {
        Put({Code::kResourceExhausted, "one reply has room for 512 MiB of tensors"},
            *out.mutable_error());
        continue;
      }
      room -= output.value->bytes();
      made.set_data(output.value->data(), output.value->bytes());
    }
  }
}

Status Take(const v1::Output& wire, eager::Output& output) {
  output.device = static_cast<int>(wire.device());
  if (wire.dtype() == v1::DTYPE_UNSPECIFIED) return {};
  PLAIT_TRY(output.dtype, Decode(wire.dtype()));
  output.shape = DimsOf(wire.shape());
  if (!wire.has_data()) return CountElements(output.dtype, output.shape).status();
  PLAIT_TRY(output.value, DecodeValue(wire.dtype(), output.shape, wire.data()));
  return {};
}

Status Take(const WireEntries& wire, std::vector<eager::Entry>& entries) {
  entries.reserve(wire.size());
  for (const v1::Entry& entry : wire) {
    eager::Entry& out = entries.emplace_back(eager::Entry{entry.id(), entry.pending()});
    if (entry.has_error()) {
      const v1::Error& error = entry.error();
      const bool known = error.code() != v1::Error::OK && v1::Error::Code_IsValid(error.code());
      out.error = {known ? static_cast<Code>(error.code()) : Code::kInternal,
                   error.message(),
                   {},
                   error.derived()};
    }
    if (entry.has_details()) out.details = std::make_shared<eager::Details>(Take(entry.details()));
    for (const v1::Output& output : entry.outputs()) {
      PLAIT_RETURN_IF_ERROR(Take(output, out.outputs.emplace_back()));
    }
  }
  return {};
}

void Put(const eager::Welcome& welcome, v1::Welcome& wire) {
  wire.set_task(welcome.task);
  wire.set_host(welcome.host);
  wire.set_pid(welcome.pid);
  wire.set_devices(welcome.devices);
  wire.set_gpus(welcome.gpus);
  wire.set_no_gpus(welcome.no_gpus);
  Encode(welcome.endpoint, *wire.mutable_endpoint());
  for (const OpSignature& op : welcome.ops) {
    v1::Signature& out = *wire.add_ops();
    out.set_name(op.name);
    out.set_least_inputs(op.least_inputs);
    out.set_most_inputs(op.most_inputs);
    out.set_stateful(op.stateful);
    for (const std::string& name : op.attributes) out.add_attributes(name);
    for (const OutputType& output : op.outputs) {
      v1::Signature::Output& made = *out.add_outputs();
      made.set_like_input(output.input);
      made.set_dtype(static_cast<v1::DType>(output.dtype));
    }
  }
}

eager::Welcome Take(const v1::Welcome& wire) {
  eager::Welcome welcome = {
      wire.task(), wire.host(), wire.pid(),    wire.devices(), Decode(wire.endpoint()),
      {},          wire.gpus(), wire.no_gpus()};
  for (const v1::Signature& op : wire.ops()) {
    OpSignature& out =
        welcome.ops.emplace_back(OpSignature{op.name(),
                                             op.least_inputs(),
                                             op.most_inputs(),
                                             {},
                                             {op.attributes().begin(), op.attributes().end()},
                                             op.stateful()});
    for (const v1::Signature::Output& output : op.outputs()) {
      out.outputs.push_back({output.like_input(), static_cast<DType>(output.dtype())});
    }
  }
  return welcome;
}

}  // namespace

void Encode(const WorkerStats& stats, v1::Stats& wire) {
  wire.set_task(stats.task);
  wire.set_host(stats.host);
  wire.set_pid(stats.pid);
  wire.set_live_tensors(stats.live_tensors);
  wire.set_live_bytes(stats.live_bytes);
  wire.set_live_steps(stats.live_steps);
  wire.set_live_functions(stats.live_functions);
  wire.set_queue_depth(stats.queue_depth);
  wire.set_contexts(stats.contexts);
  wire.set_messages_sent(stats.messages_sent);
  wire.set_memory_limit(stats.memory_limit);
  for (const SharedStats& shared : stats.shared) {
    v1::SharedStats& out = *wire.add_shared();
    out.set_name(shared.name);
    out.set_kind(shared.kind);
    out.set_device(shared.device);
    out.set_rows(shared.rows);
    out.set_bytes(shared.bytes);
    out.set_note(shared.note);
  }
}

WorkerStats Decode(const v1::Stats& wire) {
  std::vector<SharedStats> shared;
  for (const v1::SharedStats& it : wire.shared())
    shared.push_back({it.name(), it.kind(), it.device(), it.rows(), it.bytes(), it.note()});
  return {.task = wire.task(),
          .host = wire.host(),
          .pid = wire.pid(),
          .live_tensors = wire.live_tensors(),
          .live_bytes = wire.live_bytes(),
          .live_steps = wire.live_steps(),
          .live_functions = wire.live_functions(),
          .queue_depth = wire.queue_depth(),
          .contexts = wire.contexts(),
          .messages_sent = wire.messages_sent(),
          .memory_limit = wire.memory_limit(),
          .shared = std::move(shared)};
}

void Encode(const eager::Reply& reply, v1::Reply& wire) {
  std::size_t room = eager::kLongestMessage / 2;
  wire.set_answers(reply.answers);
  wire.set_window(reply.window);
  if (reply.welcome) Put(*reply.welcome, *wire.mutable_welcome());
  Put(reply.entries, *wire.mutable_entries(), room);
  Put(reply.finished, *wire.mutable_finished(), room);
  for (const eager::BrokenLink& link : reply.broken_links) {
    v1::BrokenLink& out = *wire.add_broken_links();
    out.set_peer(link.peer);
    out.set_cause(link.cause);
    out.set_exhausted(link.exhausted);
  }
}

Result<eager::Reply> Decode(const v1::Reply& wire) {
  eager::Reply reply = {.answers = wire.answers(), .window = wire.window()};
  if (wire.has_welcome()) reply.welcome = Take(wire.welcome());
  PLAIT_RETURN_IF_ERROR(Take(wire.entries(), reply.entries));
  PLAIT_RETURN_IF_ERROR(Take(wire.finished(), reply.finished));
  for (const v1::BrokenLink& link : wire.broken_links()) {
    reply.broken_links.push_back({link.peer(), link.cause(), link.exhausted()});
  }
  return reply;
}

}  // namespace plait::rpc
