#include "agent.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "calls.h"
#include "calls/agent.h"

namespace plait::python {
namespace {

namespace nb = nanobind;
using calls::Agent;
using calls::Arrival;
using calls::Envelope;
using calls::PeerId;
using AgentPointer = std::shared_ptr<Agent>;

// One count on a reference, for as long as Python keeps it.
struct ReferenceHandle {
  ReferenceHandle(AgentPointer owner, calls::Reference held)
      : agent(std::move(owner)), reference(held) {}
  ReferenceHandle(const ReferenceHandle&) = delete;
  ReferenceHandle& operator=(const ReferenceHandle&) = delete;
  ~ReferenceHandle() { agent->Drop(reference); }

  const AgentPointer agent;
  const calls::Reference reference;
};

// What Python holds, so that it need not share the pointer anew for each call.
struct BoundAgent {
  AgentPointer agent;
};

nb::object Hold(const BoundAgent& self, const calls::Reference& reference) {
  return nb::cast(new ReferenceHandle(self.agent, reference), nb::rv_policy::take_ownership);
}

nb::object KeyOf(const calls::Reference& reference) {
  return nb::make_tuple(reference.creator, reference.number);
}

// The arguments of plait._errors.error_for, or None.
nb::object ErrorOf(const Status& status) {
  if (status.ok()) return nb::none();
  return nb::make_tuple(Name(status.code()),
                        nb::bytes(status.message().data(), status.message().size()),
                        std::vector<int>(status.ranks().begin(), status.ranks().end()));
}

// A parcel is a pickle, the address and size of each further buffer, and a list of handles.
Envelope Unpack(const nb::tuple& parcel, Envelope::Kind kind, std::string name) {
  Envelope envelope = {.kind = kind, .name = std::move(name)};
  const auto pickle = nb::cast<nb::bytes>(parcel[0]);
  const auto spans = nb::cast<nb::list>(parcel[1]);
  envelope.buffers.reserve(1 + spans.size() / 2);
  envelope.buffers.emplace_back(pickle.data(), pickle.size());
  for (std::size_t i = 0; i + 1 < spans.size(); i += 2) {
    envelope.buffers.emplace_back(PyLong_AsVoidPtr(nb::handle(spans[i]).ptr()),
                                  nb::cast<std::size_t>(spans[i + 1]));
  }
  for (const nb::handle handle : nb::cast<nb::list>(parcel[2]))
    envelope.references.push_back(nb::cast<const ReferenceHandle&>(handle).reference);
  return envelope;
}

// The buffers and the handles of what has arrived.
std::pair<nb::list, nb::list> Pack(const BoundAgent& self, Envelope& envelope) {
  constexpr std::size_t kWorthWrapping = 16 << 10;
  std::pair<nb::list, nb::list> packed;
  for (const calls::Reference& reference : envelope.references)
    packed.second.append(Hold(self, reference));
  for (calls::Buffer& buffer : envelope.buffers) {
    const std::span<std::byte> bytes = buffer.bytes();
    if (bytes.size() < kWorthWrapping) {
      packed.first.append(nb::bytearray(bytes.data(), bytes.size()));
      continue;
    }
    const nb::capsule owner(new calls::Buffer(std::move(buffer)),
                            [](void* it) noexcept { delete static_cast<calls::Buffer*>(it); });
    packed.first.append(nb::ndarray<nb::numpy, std::uint8_t>(bytes.data(), {bytes.size()}, owner));
  }
  return packed;
}

nb::object Pack(const BoundAgent& self, std::optional<Arrival> arrival) {
  if (!arrival) return nb::none();
  Envelope& envelope = arrival->envelope;
  const auto [buffers, handles] = Pack(self, envelope);
  return nb::make_tuple(arrival->from, envelope.call, buffers, handles, ErrorOf(envelope.error),
                        envelope.name);
}

// Letting go of the GIL for a small message would cost more than sending it.
template <typename Work>
auto Sending(Agent::Loan loan, Work work) {
  return loan == 0 ? work() : Unlocked(work);
}

Duration DurationOf(double seconds) {
  return seconds > 1e9
             ? Duration::max()
             : std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

// `attempt` gets a time, and whether the wait has just begun. Ctrl-C is heeded between attempts.
template <typename Attempt>
auto Wait(double seconds, Attempt attempt) {
  if (seconds <= 0) return attempt(TimePoint::min(), false);
  constexpr Duration kSlice = std::chrono::milliseconds(50);
  auto outcome = Unlocked([&] {
    TimePoint now = std::chrono::steady_clock::now();
    const TimePoint end = Later(now, DurationOf(seconds));
    for (bool first = true;; first = false) {
      auto result = attempt(std::min(end, now + kSlice), first);
      if (result) return result;
      now = std::chrono::steady_clock::now();
      if (now >= end || Interrupted()) return result;
    }
  });
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  return outcome;
}

std::vector<std::string> Cards(const std::vector<nb::bytes>& cards) {
  std::vector<std::string> texts;
  texts.reserve(cards.size());
  for (const nb::bytes& card : cards) texts.emplace_back(card.c_str(), card.size());
  return texts;
}

void BindJoining(nb::class_<BoundAgent>& type) {
  using Self = const BoundAgent&;
  using Encoded = const std::vector<nb::bytes>&;
  type.def("__init__", [](BoundAgent* self, std::string name, int rank, int world_size, int threads,
                          std::string store_host, bool insecure) {
    const Agent::Options options = {std::move(name),       rank,    world_size, threads,
                                    std::move(store_host), insecure};
    new (self) BoundAgent{Checked(Unlocked([&] { return Agent::Create(options); }))};
  });
  type.def_prop_ro("address", [](Self self) { return self.agent->address(); });
  type.def("card", [](Self self) {
    const std::string card = self.agent->card();
    return nb::bytes(card.data(), card.size());
  });
  type.def("check", [](Self self, Encoded all) { return Checked(self.agent->Check(Cards(all))); });
  type.def("listen_to_other_hosts",
           [](Self self, Encoded all) { Check(self.agent->ListenToOtherHosts(Cards(all))); });
  type.def("join", [](Self self, Encoded all, PeerId place) {
    Check(self.agent->Join(Cards(all), place));
  });
  type.def("await_joined", [](Self self, double seconds) {
    const std::optional<Status> outcome =
        Wait(seconds, [&](TimePoint until, bool) { return self.agent->AwaitJoined(until); });
    Check(outcome.value_or(Status()));
    return outcome.has_value();
  });
  type.def("version", [](Self self) { return self.agent->directory().version(); });
  type.def("is_lost", [](Self self, PeerId peer) { return self.agent->IsLost(peer); });
  type.def("workers", [](Self self) {
    nb::list workers;
    for (const auto& [id, entry] : self.agent->directory().entries()) {
      workers.append(nb::make_tuple(id, entry.card.name, entry.card.rank, entry.card.Describe(),
                                    entry.member, ErrorOf(entry.fate)));
    }
    return workers;
  });
  type.def("await_idle", [](Self self, double seconds, bool leaving) {
    return Wait(seconds,
                [&](TimePoint until, bool) { return self.agent->AwaitIdle(until, leaving); });
  });
  type.def("close", [](Self self, std::string_view reason) {
    Unlocked([&] { self.agent->Close(reason); });
  });
  type.def("counts", [](Self self) {
    const Agent::Counts counts = self.agent->counts();
    return nb::make_tuple(counts.calls, counts.requests, counts.owned, counts.held, counts.inboxes);
  });
}

// The bits of `how`.
enum How : std::uint8_t { kOwn = 1, kCreates = 2, kAnnounced = 4 };

void Call(const BoundAgent& self, PeerId to, std::uint64_t call, std::string name,
          const nb::tuple& parcel, Agent::Loan loan, double timeout, int how,
          const ReferenceHandle* subject, std::string inbox) {
  using Kind = Envelope::Kind;
  Envelope request =
      Unpack(parcel, (how & kOwn) != 0 ? Kind::kOwnRequest : Kind::kRequest, std::move(name));
  request.call = call;
  if (subject != nullptr) {
    request.role = (how & kCreates) != 0 ? Envelope::Role::kCreates : Envelope::Role::kUses;
    request.subject = subject->reference;
  }
  const Agent::Delivery delivery = {timeout == 0 ? Duration::max() : DurationOf(timeout),
                                    (how & kAnnounced) != 0, std::move(inbox)};
  const Status status =
      Sending(loan, [&] { return self.agent->Call(to, std::move(request), loan, delivery); });
  if (!status.ok()) Check(status);
}

nb::object Next(const BoundAgent& self) {
  std::optional<calls::Work> work = self.agent->Next(false);
  if (!work) work = Unlocked([&] { return self.agent->Next(true); });
  if (!work) return nb::none();
  Envelope& envelope = work->envelope;
  const auto [buffers, handles] = Pack(self, envelope);
  const bool has_subject =
      envelope.role != Envelope::Role::kNone || work->kind == calls::Work::Kind::kFreed;
  return nb::make_tuple(static_cast<int>(work->kind), work->number, work->from, buffers, handles,
                        ErrorOf(envelope.error), has_subject ? KeyOf(envelope.subject) : nb::none(),
                        envelope.role == Envelope::Role::kCreates, work->needs_thread);
}

}  // namespace

void BindAgent(nb::module_& module) {
  using Self = const BoundAgent&;
  module.attr("LARGE_BUFFER") = calls::kLargeBuffer;
  nb::class_<ReferenceHandle>(module, "Reference")
      .def_prop_ro("owner", [](const ReferenceHandle& self) { return self.reference.owner; })
      .def_prop_ro("key", [](const ReferenceHandle& self) { return KeyOf(self.reference); });

  nb::class_<BoundAgent> type(module, "Agent");
  BindJoining(type);
  type.def("call", Call, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().none(), nb::arg());
  type.def("take", [](Self self, std::uint64_t call, double seconds) {
    return Pack(self, Wait(seconds, [&](TimePoint until, bool first) {
                  return self.agent->TakeResponse(call, until, first);
                }));
  });
  type.def("hurry", [](Self self, std::uint64_t call) { self.agent->Hurry(call); });
  type.def("abandon", [](Self self, std::uint64_t call) { self.agent->Abandon(call); });
  type.def("next", Next);
  type.def("reply", [](Self self, std::uint64_t request, const nb::tuple& parcel, Agent::Loan loan,
                       bool raised) {
    Envelope response = Unpack(parcel, Envelope::Kind::kResponse, "");
    Sending(loan, [&] { self.agent->Reply(request, std::move(response), loan, raised); });
  });
  type.def("post", [](Self self, PeerId to, std::string inbox, const nb::tuple& parcel,
                      Agent::Loan loan, bool opens) {
    using Kind = Envelope::Kind;
    Envelope post = Unpack(parcel, opens ? Kind::kOpeningPost : Kind::kPost, std::move(inbox));
    Check(Sending(loan, [&] { return self.agent->Post(to, std::move(post), loan); }));
  });
  type.def("announce", [](Self self, const std::string& inbox, const std::string& text) {
    self.agent->Announce(inbox, text);
  });
  type.def("open_inbox", [](Self self, const std::string& inbox) { self.agent->OpenInbox(inbox); });
  type.def("receive", [](Self self, const std::string& inbox, double seconds, bool eager) {
    return Pack(self, Wait(seconds, [&](TimePoint until, bool first) {
                  return self.agent->Receive(inbox, until, eager && first);
                }));
  });
  type.def("close_inbox",
           [](Self self, const std::string& inbox) { self.agent->CloseInbox(inbox); });
  type.def("create_reference",
           [](Self self, PeerId owner, PeerId creator, std::uint64_t number, bool ready) {
             self.agent->CreateReference({owner, creator, number}, ready);
             return Hold(self, {owner, creator, number});
           });
}

}  // namespace plait::python
