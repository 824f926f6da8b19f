#include "transport/stream_link.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/fifo.h"
#include "transport/parcel.h"

namespace plait {
namespace {

class StreamLink final : public Link {
 public:
  StreamLink(std::unique_ptr<ByteStream> socket, std::string_view kind)
      : socket_(std::move(socket)), kind_(kind) {}

  std::string_view kind() const override { return kind_; }

  bool Send(const Outgoing& outgoing) override {
    if (outgoing.now_or_never) return false;  // A socket might take only a part.
    if (queue_.empty() && WriteRest(outgoing)) return true;
    queue_.Push(outgoing);
    return false;
  }

  bool Backlogged() const override { return false; }

  bool Poll(Receiver& receiver) override {
    if (!closed().ok()) return false;
    const bool wrote = !queue_.empty() && WriteQueued();
    return ReadSome(receiver) || wrote;
  }

  void Release(Message* message) override {
    pool_.Recycle(std::unique_ptr<Parcel>(static_cast<Parcel*>(message)));
  }

  void Flush() override {}

  void Withdraw(BufferOwner* owner) override {
    if (!WithMemory([&] { AdoptBegun(owner); })) {
      write_failed_ = true;
      written_ = 0;
    }
    queue_.RemoveIf([&](const Outgoing& outgoing) {
      if (outgoing.owner == owner) owner->OnSent(outgoing.cookie);
      return outgoing.owner == owner;
    });
  }

  bool Arm(Watches watches) override {
    return socket_->Arm(!queue_.empty() && !write_failed_, watches[0]) && closed().ok();
  }

  void Disarm(Watches /*watches*/) override {}
  void CheckPeer() override {}
  bool Draining() override { return closed().ok() && socket_->Unconfirmed() > 0; }

 private:
  // The stream must stay whole, so the owner's messages that have begun go on in other memory.
  void AdoptBegun(BufferOwner* owner) {
    if (incoming_ && place_.owner == owner) {
      place_ = {incoming_->storage.Reserve(incoming_->header.payload_bytes), nullptr};
      discard_incoming_ = true;
    }
    if (written_ == 0 || queue_.front().owner != owner) return;
    Outgoing& begun = queue_.front();
    orphan_.header = begun.header;
    orphan_.KeepKey({begun.key, begun.header.key_bytes});
    orphan_.KeepPayload(begun.payload);
    owner->OnSent(begun.cookie);
    begun = {orphan_.header, orphan_.key_storage.data(), orphan_.payload};
  }

  // Writes on from written_, and returns whether that finished the message. After a failure the
  // link stays open until reading fails too, since what the peer sent before still counts.
  bool WriteRest(const Outgoing& outgoing) {
    if (write_failed_) return false;
    std::array parts = {Part(&outgoing.header, sizeof(Header)),
                        Part(outgoing.key, outgoing.header.key_bytes),
                        Part(outgoing.payload, outgoing.header.payload_bytes)};
    std::span<iovec> rest = parts;
    const std::size_t total = parts[0].iov_len + parts[1].iov_len + parts[2].iov_len;
    if (total <= joined_.size()) {
      // The system takes one part faster than three.
      std::byte* end = joined_.data();
      for (const iovec& part : parts) {
        end = std::copy_n(static_cast<const std::byte*>(part.iov_base), part.iov_len, end);
      }
      rest = rest.first(1);
      rest[0] = Part(joined_.data(), total);
    }
    std::size_t skip = written_;
    for (; skip >= rest[0].iov_len; rest = rest.subspan(1)) skip -= rest[0].iov_len;
    rest[0] = Part(static_cast<std::byte*>(rest[0].iov_base) + skip, rest[0].iov_len - skip);

    const Result<std::size_t> bytes = socket_->Write(rest);
    write_failed_ = !bytes.ok();
    if (write_failed_) return false;
    written_ += *bytes;
    if (written_ < total) return false;
    written_ = 0;
    return true;
  }

  bool WriteQueued() {
    const std::size_t before = written_;
    if (!WriteRest(queue_.front())) return written_ != before;
    const Outgoing sent = queue_.Pop();
    if (sent.owner != nullptr) sent.owner->OnSent(sent.cookie);
    return true;
  }

  // One read: the rest of a payload goes straight to its place, and what follows to the buffer.
  bool ReadSome(Receiver& receiver) {
    const std::size_t missing = incoming_ ? incoming_->header.payload_bytes - filled_ : 0;
    const std::array parts = {Part(incoming_ ? place_.data + filled_ : nullptr, missing),
                              Part(buffer_.data() + buffered_, buffer_.size() - buffered_)};
    const Result<std::size_t> bytes = socket_->Read(std::span(parts).subspan(incoming_ ? 0 : 1));
    if (!bytes.ok()) {
      // The peer's last word may have been that it has all of a message.
      if (written_ > 0) WriteQueued();
      Close(bytes.status());
      return true;
    }
    if (*bytes == 0) return false;
    filled_ += std::min(*bytes, missing);
    buffered_ += *bytes - std::min(*bytes, missing);
    WithMemory([&] { Parse(receiver); });
    return true;
  }

  void Parse(Receiver& receiver) {
    std::string_view rest(buffer_.data(), buffered_);
    while (incoming_ || Begin(rest, receiver)) {
      const std::size_t size = incoming_->header.payload_bytes;
      const std::size_t taken = std::min(rest.size(), size - filled_);
      if (taken > 0) std::memcpy(place_.data + filled_, rest.data(), taken);
      rest.remove_prefix(taken);
      filled_ += taken;
      if (filled_ < size) break;
      incoming_->payload = place_.data;
      if (std::exchange(discard_incoming_, false)) {
        Release(incoming_.release());
      } else {
        receiver.OnMessage(incoming_.release());
      }
    }
    std::memmove(buffer_.data(), rest.data(), rest.size());
    buffered_ = rest.size();
  }

  // Starts a message if `rest` holds its header and key.
  bool Begin(std::string_view& rest, Receiver& receiver) {
    Header header;
    if (rest.size() < sizeof header) return false;
    std::memcpy(&header, rest.data(), sizeof header);
    if (header.payload_bytes > kLongestPayload || header.key_bytes > kLongestKey) {
      Close(
          {Code::kInternal, fmt::format("the peer announced a message of {} bytes with a key of {}",
                                        header.payload_bytes, header.key_bytes)});
      return false;
    }
    if (rest.size() < sizeof header + header.key_bytes) return false;
    incoming_ = pool_.Take();
    incoming_->header = header;
    incoming_->link = this;
    incoming_->KeepKey(rest.substr(sizeof header, header.key_bytes));
    rest.remove_prefix(sizeof header + header.key_bytes);
    filled_ = 0;
    place_ = {};
    if (header.payload_bytes > rest.size()) place_ = receiver.PlaceFor(header, incoming_->key);
    if (place_.data == nullptr) place_.data = incoming_->storage.Reserve(header.payload_bytes);
    return true;
  }

  const std::unique_ptr<ByteStream> socket_;
  const std::string_view kind_;

  Fifo<Outgoing> queue_;
  std::size_t written_ = 0;  // Of the first message in the queue.
  bool write_failed_ = false;
  Parcel orphan_;
  std::array<std::byte, 512> joined_ = {};

  ParcelPool pool_;
  std::unique_ptr<Parcel> incoming_;
  Receiver::Place place_;
  std::size_t filled_ = 0;
  bool discard_incoming_ = false;
  std::array<char, 8192> buffer_ = {};  // Holds at least a header and the longest key.
  std::size_t buffered_ = 0;
};

}  // namespace

std::unique_ptr<Link> MakeStreamLink(std::unique_ptr<ByteStream> socket, std::string_view kind) {
  return std::make_unique<StreamLink>(std::move(socket), kind);
}

}  // namespace plait
