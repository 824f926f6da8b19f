#include "rendezvous/channel.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "base/try.h"
#include "base/wire.h"
#include "tensor/shape.h"

namespace plait::rendezvous {

struct ValueHeader {
  DType dtype = DType::kBytes;  // That for a dead value.
  Dims shape;
  std::size_t bytes = 0;
};

namespace {

constexpr std::size_t kSendsAhead = 2;
constexpr int kPiecesPerPoll = 8;
constexpr std::size_t kMostUploads = 32;  // Of one bundle.
constexpr std::uint8_t kDead = 255;       // In place of an element type.

// What a push counts for: its bytes, and what it takes to keep each of its values.
std::size_t Weight(std::size_t bytes, std::size_t values) { return bytes + 512 * (values + 1); }

void Describe(const Bundle& bundle, WireWriter& writer) {
  writer.Put(static_cast<std::uint16_t>(bundle.size()));
  for (const Value& value : bundle) {
    writer.Put(value ? static_cast<std::uint8_t>(value->dtype()) : kDead);
    if (!value) continue;
    writer.Put(static_cast<std::uint8_t>(value->shape().size()));
    for (const std::int64_t size : value->shape()) writer.Put(size);
  }
}

bool ReadValueHeaders(WireReader& reader, std::vector<ValueHeader>& forms) {
  const auto count = reader.Get<std::uint16_t>();
  if (count > kLargestBundle) return false;
  forms.resize(count);
  for (ValueHeader& form : forms) {
    const auto type = reader.Get<std::uint8_t>();
    if (type == kDead) continue;
    form.dtype = static_cast<DType>(type);
    for (auto axes = reader.Get<std::uint8_t>(); axes > 0; --axes) {
      form.shape.push_back(reader.Get<std::int64_t>());
    }
    const Result<std::size_t> elements = CountElements(form.dtype, form.shape);
    if (!elements.ok() || form.dtype == DType::kBytes) return false;
    form.bytes = *elements * SizeOf(form.dtype);
  }
  return true;
}

Result<Bundle> Allocate(const Memory& host, const Memory* into,
                        const std::vector<ValueHeader>& forms) {
  Bundle bundle(forms.size());
  for (std::size_t i = 0; i < forms.size(); ++i) {
    if (forms[i].dtype == DType::kBytes) continue;
    const bool stays = into == nullptr || Memory::StaysOnHost(forms[i].dtype, forms[i].bytes);
    PLAIT_TRY(bundle[i], (stays ? host : *into).Allocate(forms[i].dtype, forms[i].shape));
  }
  return bundle;
}

}  // namespace

class Channel::Pushed final : public Delivery {
 public:
  Pushed(std::weak_ptr<Channel> channel, std::size_t weight, Result<Bundle> bundle)
      : channel_(std::move(channel)), weight_(weight), bundle_(std::move(bundle)) {}
  ~Pushed() override {
    if (const auto channel = channel_.lock()) channel->Free(weight_);
  }

  void Collect(const Memory* /*into*/, OnBundle done) override { done(std::move(bundle_)); }

 private:
  const std::weak_ptr<Channel> channel_;
  const std::size_t weight_;
  Result<Bundle> bundle_;
};

class Channel::Offered final : public Delivery {
 public:
  Offered(std::weak_ptr<Channel> channel, std::uint64_t id, std::vector<ValueHeader> forms)
      : channel_(std::move(channel)), id_(id), forms_(std::move(forms)) {}
  ~Offered() override {
    if (const auto channel = channel_.lock()) channel->Tell(Type::kDecline, id_);
  }

  void Collect(const Memory* into, OnBundle done) override {
    const auto channel = channel_.lock();
    if (!channel || !channel->link_) {
      return done(Status(Code::kPeerFailed, "the link to its source broke"));
    }
    Result<Bundle> bundle = Allocate({channel->shared_.ledger}, into, forms_);
    if (!bundle.ok()) return done(bundle.status());
    channel_.reset();
    channel->Tell(Type::kPull, id_);
    Sink sink(*std::move(bundle));
    if (auto empty = sink.Finish()) return done(*std::move(empty));
    if (channel->pulls_.contains(id_)) return done(Status(Code::kInternal, "it was offered twice"));
    channel->pulls_.emplace(id_, Pull{std::move(sink), std::move(done)});
  }

 private:
  std::weak_ptr<Channel> channel_;
  const std::uint64_t id_;
  const std::vector<ValueHeader> forms_;
};

void Channel::Attach(std::unique_ptr<Link> link) {
  link_ = std::move(link);
  for (QueuedSend& send : std::exchange(sends_, {})) Post(std::move(send));
  for (const UseLink& use : std::exchange(awaiting_link_, {})) use(link_);
  shared_.wake();
}

void Channel::WithLink(UseLink use) {
  link_ ? use(link_) : awaiting_link_.push_back(std::move(use));
}

void Channel::Post(QueuedSend send) {
  if (!broken_.ok()) return;
  QueuedSend& kept = sends_.emplace_back(std::move(send));
  if (!link_) return;
  const auto* text = reinterpret_cast<const std::byte*>(kept.text.data());
  if (link_->Send({kept.header, nullptr, kept.piece.bytes > 0 ? kept.piece.data : text, this})) {
    sends_.pop_back();
  } else {
    shared_.wake();
  }
  link_->Flush();
}

void Channel::Tell(Type type, std::uint64_t number) {
  QueuedSend send;
  send.header.type = static_cast<std::uint8_t>(type);
  send.header.words[0] = number;
  Post(std::move(send));
}

void Channel::Send(StepId step, const Key& key, Bundle bundle, OnLeft done) {
  ++shared_.bundles_sent;
  WireWriter writer;
  writer.Put(key.frame).Put(key.iteration).Put(key.edge);
  Describe(bundle, writer);
  std::size_t bytes = writer.bytes().size();
  for (const Value& value : bundle) bytes += value ? value->bytes() : 0;
  const auto on_host = [](const Value& value) { return Memory().Holds(value); };
  const bool push = bytes <= kLargestPush && std::ranges::all_of(bundle, on_host) &&
                    credit_.Spend(Weight(bytes, bundle.size()));
  QueuedSend send;
  send.header.type = static_cast<std::uint8_t>(push ? Type::kPush : Type::kOffer);
  send.header.words = {push ? 0 : ++last_offer_, step.context, step.step};
  send.text.reserve(push ? bytes : 0);
  send.text = writer.bytes();
  if (push) {
    for (const Value& value : std::exchange(bundle, {})) {
      if (value) send.text.append(reinterpret_cast<const char*>(value->data()), value->bytes());
    }
  }
  send.header.payload_bytes = static_cast<std::uint32_t>(send.text.size());
  Post(std::move(send));
  if (push) return done({});
  offers_.emplace(last_offer_,
                  Offer{last_offer_, step, Source(std::move(bundle)), std::move(done)});
}

void Channel::Withdraw(StepId step) {
  const auto forgotten = [&](const Offer& offer) { return offer.step == step; };
  std::erase_if(offers_, [&](const auto& entry) { return forgotten(entry.second); });
  for (const Offer& offer : streams_) {
    if (forgotten(offer)) Tell(Type::kGone, offer.id);
  }
  std::erase_if(streams_, forgotten);
}

bool Channel::Stream() {
  int sent = 0;
  for (std::size_t idle = 0;
       sent < kPiecesPerPoll && idle < streams_.size() && sends_.size() < kSendsAhead;) {
    // Each takes a turn, so that a huge one does not hold up the others.
    Offer offer = std::move(streams_.front());
    streams_.pop_front();
    Result<std::optional<Piece>> piece = offer.source.Next(shared_.bell);
    const bool moves = piece.ok() && *piece;
    if (moves) {
      QueuedSend send = {.piece = std::move(**piece)};
      send.header.type = static_cast<std::uint8_t>(Type::kPiece);
      send.header.words[0] = offer.id;
      send.header.payload_bytes = static_cast<std::uint32_t>(send.piece.bytes);
      Post(std::move(send));
    }
    const bool ends = !piece.ok() || offer.source.done();
    moves || ends ? void(++sent) : void(++idle);
    if (!ends) {
      streams_.push_back(std::move(offer));
      continue;
    }
    if (!piece.ok()) Tell(Type::kGone, offer.id);
    offer.source.Drop();
    offer.done(piece.status());
  }
  return sent > 0;
}

// Ends the pulls whose last piece has reached its memory.
bool Channel::Land() {
  std::vector<std::pair<OnBundle, Result<Bundle>>> landed;
  for (auto pull = pulls_.begin(); pull != pulls_.end();) {
    std::optional<Result<Bundle>> whole = pull->second.sink.Finish();
    if (whole) landed.emplace_back(std::move(pull->second.done), std::move(*whole));
    pull = whole ? pulls_.erase(pull) : std::next(pull);
  }
  for (auto& [done, bundle] : landed) done(std::move(bundle));
  return !landed.empty();
}

bool Channel::Paused() {
  return std::ranges::any_of(pulls_,
                             [](auto& pull) { return pull.second.sink.Backlog() > kMostUploads; });
}

bool Channel::Poll() {
  if (!link_ || !broken_.ok()) return false;
  if (Paused()) return false;
  bool moved = link_->Poll(*this);
  heard_ += arrived_.size();
  for (Message* message : arrived_) {
    if (IsInCircuit(message->header)) {
      PassToCircuit(message);
      continue;
    }
    if (broken_.ok() && !Handle(*message)) Break({Code::kInternal, "a message was malformed"});
    link_->Release(message);
  }
  arrived_.clear();
  moved |= Land();
  if (!link_->closed().ok()) Break(link_->closed());
  const bool streamed = broken_.ok() && Stream();
  link_->Flush();
  return moved || streamed;
}

Receiver::Place Channel::PlaceFor(const Header& header, std::string_view /*key*/) {
  // A message that has not been handled yet may move the cursor, or end the pull.
  if (IsInCircuit(header) || static_cast<Type>(header.type) != Type::kPiece || !arrived_.empty())
    return {};
  const auto pull = pulls_.find(header.words[0]);
  if (pull == pulls_.end() || !pull->second.sink.Fits(header.payload_bytes)) return {};
  std::byte* place = pull->second.sink.place();
  return {place, place == nullptr ? nullptr : this};
}

bool Channel::Handle(const Message& message) {
  const std::uint64_t number = message.header.words[0];
  switch (static_cast<Type>(message.header.type)) {
    case Type::kPush:
    case Type::kOffer:
      return TakeBundle(message);
    case Type::kPull:
      if (auto offer = offers_.extract(number)) {
        streams_.push_back(std::move(offer.mapped()));
      } else {
        Tell(Type::kGone, number);
      }
      return true;
    case Type::kDecline:
      if (const auto offer = offers_.extract(number)) offer.mapped().done({});
      return true;
    case Type::kPiece:
      return TakePiece(message);
    case Type::kGone:
      if (const auto pull = pulls_.extract(number)) {
        pull.mapped().done(Status(Code::kCancelled, "its source has given up", {}, true));
      }
      return true;
    case Type::kCredit:
      return credit_.Regain(number);
    case Type::kUnheard:
      Break({Code::kPeerFailed, fmt::format("nothing came on it for {:g} s at its other end",
                                            Seconds(Duration(number)))});
      return true;
  }
  return false;
}

bool Channel::TakeBundle(const Message& message) {
  const Header& header = message.header;
  WireReader reader({reinterpret_cast<const char*>(message.payload), header.payload_bytes});
  const Key key = {peer_, reader.Get<std::uint64_t>(), reader.Get<std::uint64_t>(),
                   reader.Get<std::uint32_t>()};
  std::vector<ValueHeader> forms;
  if (!ReadValueHeaders(reader, forms)) return false;
  std::unique_ptr<Delivery> delivery;
  if (static_cast<Type>(header.type) == Type::kOffer) {
    if (!reader.Finished()) return false;
    delivery = std::make_unique<Offered>(weak_from_this(), header.words[0], std::move(forms));
  } else {
    std::size_t bytes = 0;
    for (const ValueHeader& form : forms) bytes += form.bytes;
    const char* elements = reader.GetRaw(bytes).data();
    const std::size_t weight = Weight(header.payload_bytes, forms.size());
    if (!reader.Finished() || !held_.Spend(weight)) return false;
    Result<Bundle> bundle = Allocate({shared_.ledger}, nullptr, forms);
    for (std::size_t i = 0; bundle.ok() && i < forms.size(); elements += forms[i++].bytes) {
      if (forms[i].bytes > 0) std::memcpy((*bundle)[i]->data(), elements, forms[i].bytes);
    }
    delivery = std::make_unique<Pushed>(weak_from_this(), weight, std::move(bundle));
  }
  if (const auto table = shared_.find_table({header.words[1], header.words[2]})) {
    table->Send(key, std::move(delivery));
  }
  return true;
}

bool Channel::TakePiece(const Message& message) {
  const auto pull = pulls_.find(message.header.words[0]);
  const std::size_t bytes = message.header.payload_bytes;
  if (pull == pulls_.end() || !pull->second.sink.Fits(bytes)) return false;
  pull->second.sink.Put(message.payload, bytes, shared_.bell);
  return true;
}

void Channel::PassToCircuit(Message* message) {
  const std::optional<CircuitName> name = CircuitName::Decode(message->key);
  if (!name) Break({Code::kInternal, "a message was malformed"});
  const std::shared_ptr<Table> table = broken_.ok() ? shared_.find_table(name->step) : nullptr;
  const std::shared_ptr<Circuit> circuit = table ? table->CircuitOf(name->key) : nullptr;
  circuit ? circuit->Deliver(link_, message) : link_->Release(message);
}

void Channel::Free(std::size_t bytes) {
  held_.Regain(bytes);
  if (refund_.Add(bytes)) Tell(Type::kCredit, refund_.Take());
}

std::uint64_t Channel::Beat() {
  if (sends_.empty()) Tell(Type::kCredit, refund_.Take());
  return Paused() ? ++heard_ : heard_;
}

void Channel::Break(const Status& why) {
  if (!broken_.ok()) return;
  broken_ = why;
  shared_.wake();
}

void Channel::Close() {
  link_.reset();
  sends_.clear();
  const Status cause(Code::kPeerFailed, fmt::format("its link broke: {}", broken_.message()));
  for (const UseLink& use : std::exchange(awaiting_link_, {})) use(cause);
  for (const auto& [id, offer] : std::exchange(offers_, {})) offer.done(cause);
  for (const Offer& offer : std::exchange(streams_, {})) offer.done(cause);
  for (const auto& [id, pull] : std::exchange(pulls_, {})) pull.done(cause);
}

}  // namespace plait::rendezvous
