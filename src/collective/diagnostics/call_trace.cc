#include "collective/diagnostics/call_trace.h"

#include "base/hash.h"

namespace plait {

std::uint64_t BeginSpan(Tracer& tracer, std::uint64_t job, const Operation& operation) {
  const Call& call = operation.call();
  const std::string& key = operation.stream().key;
  Span span = {.scope = job + operation.group().id,
               .step = key.empty() ? operation.number() : Hash().AddAll(key).value(),
               .kind = key.empty() ? Span::Kind::kCollective : Span::Kind::kKeyedCollective};
  if (IsTransfer(call.kind))
    span.kind = call.kind == Collective::kSend ? Span::Kind::kSend : Span::Kind::kReceive;
  for (const Tensor& tensor : (call.input ? call.input : call.output).tensors)
    span.bytes += tensor.bytes();
  return tracer.Begin(span, fmt::format("{} on {}", operation.Title(), operation.group().name));
}

void EndSpan(Tracer& tracer, std::uint64_t job, const Operation& operation) {
  const Collective kind = operation.call().kind;
  const Transfer& transfer = operation.transfer();
  const int sender = kind == Collective::kSend ? operation.group().rank : transfer.peer();
  const bool flows = IsTransfer(kind) && transfer.number() != 0;
  tracer.End(operation.span, operation.cause(), 0,
             flows
                 ? Hash().Add(job + operation.group().id).Add(sender).Add(transfer.number()).value()
                 : 0);
}

}  // namespace plait
