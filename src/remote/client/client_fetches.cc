// How the Client fetches a value.

#include <algorithm>

#include "remote/client/client.h"

namespace plait::eager {

void Client::FetchOnLink(const OpPtr& op, const Ref& ref) {
  Queue& queue = *queues_[ref.place.worker];
  op->uses_link = true;
  ++op->waits;
  peer_pool_.ChannelTo(queue.welcome().endpoint);
  tracker_.AddPart(op, queue, {.body = Send{ref.place.handle, peer_pool_.endpoint().incarnation}},
                   {});
  Tracker::Watch(op, [this, id = op->id] { steps_.Close(id); });
  steps_.Open(op->id)->Receive(
      {queue.incarnation()}, [this, op](Result<rendezvous::Bundle> bundle) {
        if (op->settled) return;
        if (!bundle.ok()) return tracker_.Advance(op, tracker_.Word(*op, bundle.status()));
        if (bundle->size() != 1 || !bundle->front()) {
          return tracker_.Fail(op, {Code::kInternal, "the worker sent something else"});
        }
        op->outputs[0].value = std::move(bundle->front());
        tracker_.Advance(op);
      });
}

void Client::Fetch(const RefPtr& given, std::function<void(Result<Value>)> done) {
  const RefPtr ref = Read(given, {.site = given->op->site});
  ref->op->observed = true;
  if (const Status poison = Check(*ref); !poison.ok()) return done(poison);
  Queue& queue = *queues_[ref->place.worker];
  const std::optional<std::size_t> bytes = BytesOf(*ref);
  // Whatever did not bring the value leaves its size known, so a second try does.
  const auto finish = [this, ref, done = std::move(done)](Output& output, const Status& error) {
    if (const Status poison = Check(*ref); !poison.ok()) return done(poison);
    if (!error.ok()) return done(error);
    output.value ? done(Value(output.value)) : Fetch(ref, done);
  };

  // A tiny value can come with its op's own entry, which saves a message each way.
  const auto part = std::ranges::find(ref->op->parts, queue.number(), &Op::Part::worker);
  if (part->open && bytes.value_or(0) <= kLargestPeek && ref->place.handle.output < kMostPeeks) {
    if (Item* unsent = queue.Unsent(part->position)) part->peeks = unsent->peek = true;
    if (part->peeks) {
      return Tracker::Watch(ref->op, [finish, ref] { finish(ref->op->outputs[ref->output], {}); });
    }
  }
  const OpPtr op = tracker_.Make("fetch", ref->op->site, DeviceOf(*ref));
  op->outputs = {{ref->spec.dtype}};
  Tracker::Follow(op, ref->op);
  if (bytes.value_or(0) > kLargestInline) {
    FetchOnLink(op, *ref);
  } else {
    op->fetches = true;
    tracker_.AddPart(op, queue, {.body = eager::Fetch{ref->place.handle, kLargestInline}}, {});
  }
  Tracker::Watch(op, [finish, &op = *op, known = bytes.has_value()] {
    const bool withheld = op.error.ok() && known && !op.outputs[0].value;
    finish(op.outputs[0],
           withheld ? Status(Code::kInternal, "the worker sent no value") : op.error);
  });
  tracker_.Begin(op, std::nullopt);
}

}  // namespace plait::eager
