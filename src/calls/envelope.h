// What the workers of a group of Python calls send each other. This folder never looks into a
// buffer: the first is a pickle, and the others are the memory of tensors.
#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/wire.h"

namespace plait::calls {

// A worker's place in the order of joining. It is never used again, unlike a name or a rank.
using PeerId = std::uint32_t;

// Names a value that `owner` keeps for whoever holds the reference.
struct Reference {
  auto operator<=>(const Reference&) const = default;

  void Encode(WireWriter& writer) const { writer.Put(owner).Put(creator).Put(number); }
  static Reference Decode(WireReader& reader) {
    return {reader.Get<PeerId>(), reader.Get<PeerId>(), reader.Get<std::uint64_t>()};
  }

  PeerId owner = 0;
  PeerId creator = 0;
  std::uint64_t number = 0;  // The creator counts these.
};

// Bytes, in the sender's memory or in their own.
class Buffer {
 public:
  Buffer(const void* data, std::size_t size)
      : bytes_(static_cast<std::byte*>(const_cast<void*>(data)), size) {}
  // Both give nothing if there is no memory.
  static std::optional<Buffer> Allocate(std::size_t size);
  static std::optional<Buffer> CopyOf(std::span<const std::byte> bytes);

  std::span<std::byte> bytes() const { return bytes_; }
  std::string_view text() const {
    return {reinterpret_cast<const char*>(bytes_.data()), bytes_.size()};
  }

 private:
  struct Free {
    void operator()(std::byte* data) const;
    std::size_t size;
  };

  std::span<std::byte> bytes_;
  std::unique_ptr<std::byte, Free> memory_;
};

struct Envelope {
  enum class Kind : std::uint8_t {
    kRequest,
    kOwnRequest,  // One of the library's, which runs even while the program's fill the pool.
    kResponse,
    kPost,         // For the inbox `name`. It is dropped unless that is open.
    kOpeningPost,  // The same, but it opens the inbox.
    kNote,         // For References.
    kBeat,
  };
  // What a request has to do with its `subject`.
  enum class Role : std::uint8_t {
    kNone,
    kCreates,
    kUses,  // It waits until the value exists.
  };

  Kind kind = Kind::kBeat;
  Role role = Role::kNone;
  std::uint64_t call = 0;  // As the caller numbers it. A request with 0 gets no response.
  Reference subject;
  std::string name;  // Of the function or the inbox.
  std::vector<Reference> references;
  std::vector<Buffer> buffers;
  Status error;  // Instead of the buffers.
};

}  // namespace plait::calls
