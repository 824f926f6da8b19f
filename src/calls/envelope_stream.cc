#include "calls/envelope_stream.h"

#include <fmt/core.h>

#include <algorithm>

namespace plait::calls {
namespace {

constexpr std::size_t kPiece = 256 << 10;
constexpr int kPiecesInARow = 8;
constexpr std::uint8_t kHasError = 0x80;

// Seven bits a byte, so that a small call fits into one cell of shared memory.
void PutCount(std::string& to, std::uint64_t count) {
  for (; count >= 0x80; count >>= 7) to += static_cast<char>(count | 0x80);
  to += static_cast<char>(count);
}

std::uint64_t GetCount(WireReader& reader) {
  std::uint64_t count = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = reader.Get<std::uint8_t>();
    count |= std::uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) break;
  }
  return count;
}

void PutReference(std::string& to, const Reference& reference) {
  PutCount(to, reference.owner);
  PutCount(to, reference.creator);
  PutCount(to, reference.number);
}

Reference GetReference(WireReader& reader) {
  return {static_cast<PeerId>(GetCount(reader)), static_cast<PeerId>(GetCount(reader)),
          GetCount(reader)};
}

void PutHead(std::string& to, const Envelope& envelope) {
  const std::size_t start = to.size();
  to.append(sizeof(std::uint64_t), '\0');
  to += static_cast<char>(envelope.kind);
  to += static_cast<char>(static_cast<int>(envelope.role) | (envelope.error.ok() ? 0 : kHasError));
  if (!envelope.error.ok()) to += WireWriter().PutStatus(envelope.error).bytes();
  if (envelope.role != Envelope::Role::kNone) PutReference(to, envelope.subject);
  PutCount(to, envelope.call);
  PutCount(to, envelope.name.size());
  to += envelope.name;
  PutCount(to, envelope.references.size());
  for (const Reference& reference : envelope.references) PutReference(to, reference);
  PutCount(to, envelope.buffers.size());
  for (const Buffer& buffer : envelope.buffers) {
    PutCount(to, buffer.text().size());
    if (buffer.text().size() < kLargeBuffer) to += buffer.text();
  }
  const std::uint64_t size = to.size() - start - sizeof size;
  std::memcpy(to.data() + start, &size, sizeof size);
}

}  // namespace

EnvelopeStream::~EnvelopeStream() {
  if (link_) link_->Withdraw(this);
  link_.reset();
  for (const Segment& segment : unsent_) {
    if (segment.loan != 0) on_returned_(segment.loan);
  }
}

void EnvelopeStream::Queue(const Envelope& envelope, Loan loan) {
  const bool joins = !unsent_.empty() && unsent_.back().bulk.empty() &&
                     unsent_.back().heads.size() < kLargeBuffer &&
                     (unsent_.size() > 1 || in_flight_ == 0);
  std::string& heads = (joins ? unsent_.back() : unsent_.emplace_back()).heads;
  const std::size_t before = heads.size();
  try {
    PutHead(heads, envelope);
  } catch (const std::bad_alloc&) {
    joins ? heads.resize(before) : unsent_.pop_back();
    throw;
  }
  for (const Buffer& buffer : envelope.buffers) {
    if (buffer.bytes().size() >= kLargeBuffer) unsent_.push_back({.bulk = buffer.bytes()});
  }
  unsent_.back().loan = loan;
}

bool EnvelopeStream::Flush() {
  if (!link_) return false;
  int pieces = 0;
  for (; pieces < kPiecesInARow && in_flight_ == 0 && !unsent_.empty(); ++pieces) {
    const Segment& segment = unsent_.front();
    const bool bulk = !segment.bulk.empty();
    const auto rest =
        (bulk ? segment.bulk : std::as_bytes(std::span(segment.heads))).subspan(sent_);
    in_flight_ = std::min(rest.size(), kPiece);
    const Header header = {.payload_bytes = static_cast<std::uint32_t>(in_flight_),
                           .type = bulk ? kBulk : kHeads};
    if (link_->Send({.header = header, .payload = rest.data(), .owner = this})) Advance();
    link_->Flush();
  }
  return pieces > 0;
}

void EnvelopeStream::Advance() {
  sent_ += std::exchange(in_flight_, 0);
  const Segment& segment = unsent_.front();
  if (sent_ < segment.heads.size() + segment.bulk.size()) return;
  if (segment.loan != 0) on_returned_(segment.loan);
  unsent_.pop_front();
  sent_ = 0;
}

bool EnvelopeStream::Poll(std::vector<Envelope>& arrived) {
  if (!link_ || !broken_.ok()) return false;
  arrived_ = &arrived;
  const bool moved = link_->Poll(*this);
  if (moved) link_->Flush();
  if (broken_.ok()) broken_ = link_->closed();
  return (backlogged() && Flush()) || moved;
}

void EnvelopeStream::OnMessage(Message* message) {
  const std::unique_ptr<Message, void (*)(Message*)> held(
      message, [](Message* it) { it->link->Release(it); });
  ++heard_;
  if (!broken_.ok()) return;
  if (message->header.type == kBulk) return TakeBulk(*message);
  TakeHeads({reinterpret_cast<const char*>(message->payload), message->header.payload_bytes});
}

Receiver::Place EnvelopeStream::PlaceFor(const Header& header, std::string_view /*key*/) {
  const bool fits =
      header.type == kBulk && !missing_.empty() && header.payload_bytes <= missing_.front().second;
  return fits ? Place{missing_.front().first, this} : Place();
}

void EnvelopeStream::TakeHeads(std::string_view bytes) {
  const bool continues = !partial_head_.empty();
  if (continues) bytes = partial_head_.append(bytes);
  constexpr std::size_t kPrefix = sizeof(std::uint64_t);
  while (bytes.size() >= kPrefix && broken_.ok()) {
    const auto size = WireReader(bytes).Get<std::uint64_t>();
    if (bytes.size() - kPrefix < size) break;
    TakeHead(bytes.substr(kPrefix, size));
    bytes.remove_prefix(kPrefix + size);
  }
  continues ? partial_head_.erase(0, partial_head_.size() - bytes.size())
            : partial_head_.assign(bytes);
  if (continues && partial_head_.empty()) partial_head_.shrink_to_fit();
}

void EnvelopeStream::TakeHead(std::string_view head) {
  if (!missing_.empty()) return Break();
  WireReader reader(head);
  Envelope& envelope = incoming_;
  envelope.kind = reader.Get<Envelope::Kind>();
  const auto role = reader.Get<std::uint8_t>();
  envelope.role = static_cast<Envelope::Role>(role & ~kHasError);
  if ((role & kHasError) != 0) envelope.error = reader.GetStatus();
  if (envelope.role != Envelope::Role::kNone) envelope.subject = GetReference(reader);
  envelope.call = GetCount(reader);
  envelope.name = reader.GetRaw(GetCount(reader));
  for (auto left = std::min<std::uint64_t>(GetCount(reader), head.size()); left > 0; --left)
    envelope.references.push_back(GetReference(reader));
  for (auto left = std::min<std::uint64_t>(GetCount(reader), head.size()); left > 0; --left) {
    const std::uint64_t size = GetCount(reader);
    const bool large = size >= kLargeBuffer;
    std::optional<Buffer> buffer =
        large ? Buffer::Allocate(size)
              : Buffer::CopyOf(std::as_bytes(std::span(reader.GetRaw(size))));
    if (large) missing_.emplace_back(buffer ? buffer->bytes().data() : nullptr, size);
    if (buffer) {
      envelope.buffers.push_back(*std::move(buffer));
    } else {
      envelope.error = OutOfMemory(fmt::format("a message's {} bytes", size));
    }
  }
  const bool known =
      envelope.kind <= Envelope::Kind::kBeat && envelope.role <= Envelope::Role::kUses;
  reader.Finished() && known ? DeliverIfWhole() : Break();
}

void EnvelopeStream::TakeBulk(const Message& message) {
  const std::size_t size = message.header.payload_bytes;
  if (missing_.empty() || size > missing_.front().second) return Break();
  auto& [place, left] = missing_.front();
  if (place != nullptr) {
    if (place != message.payload) copy_.Copy(place, message.payload, size);
    place += size;
  }
  left -= size;
  if (left == 0) missing_.pop_front();
  DeliverIfWhole();
}

void EnvelopeStream::DeliverIfWhole() {
  if (!missing_.empty()) return;
  if (!incoming_.error.ok()) incoming_.buffers.clear();
  arrived_->push_back(std::exchange(incoming_, {}));
}

void EnvelopeStream::Break() { broken_ = {Code::kInternal, "a message on it was malformed"}; }

}  // namespace plait::calls
