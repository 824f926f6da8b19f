// An operation's way to the links, by the ranks of its group.
#pragma once

#include <cstring>
#include <span>
#include <string_view>

#include "base/cores.h"
#include "collective/algorithms/plan.h"
#include "collective/engine/peer_table.h"
#include "tensor/copy.h"
#include "tensor/reduce.h"

namespace plait {

// Header::type.
inline constexpr std::uint8_t kSignatureMessage = 1;  // The words are a Signature.
inline constexpr std::uint8_t kPieceMessage = 2;      // A tag, a piece's number and Port::transfer.
inline constexpr std::uint8_t kOfferMessage = 3;      // An Offer.
inline constexpr std::uint8_t kAnswerMessage = 4;     // Yes or no, room freed, and the transfer.
inline constexpr std::uint8_t kCloseMessage = 5;      // The sender's last in this group.

// In Header::flags: of a group's call #0, which may come before the receiver has made the group.
inline constexpr std::uint8_t kGreeting = 8;

struct Port {
  bool Reach(int rank) const { return peers->Reach(members[rank]); }
  Link& link(int rank) const { return *peers->link(members[rank]); }

  // The rest of the header is filled in here. Returns what Link::Send does.
  bool Send(int rank, Outgoing& outgoing) { return Send(rank, outgoing, key); }
  bool Send(int rank, Outgoing& outgoing, std::string_view own_key) {
    outgoing.header.group = group;
    if (greets) outgoing.header.flags |= kGreeting;
    outgoing.header.key_bytes = static_cast<std::uint16_t>(own_key.size());
    outgoing.header.cpu = CurrentCpu();
    outgoing.key = own_key.data();
    outgoing.owner = owner;
    if (link(rank).Send(outgoing)) return true;
    ++unfinished_sends;
    return false;
  }

  PeerTable* peers = nullptr;
  std::span<const int> members;
  std::uint64_t group = 0;
  std::string_view key;
  BufferOwner* owner = nullptr;
  std::uint64_t transfer = 0;  // 0 for a collective.
  bool greets = false;
  std::size_t unfinished_sends = 0;
};

// A part that has no contiguous memory, and is packed or unpacked a piece at a time.
struct StridedPart {
  bool operator==(const StridedPart&) const = default;

  const Tensor* tensor = nullptr;  // Null for any other part.
  std::size_t first = 0;           // Its first byte in the tensor's row-major form.
};

// The memory that a plan works on.
struct Buffers {
  static StridedPart Strided(std::span<const StridedPart> parts, int part) {
    return static_cast<std::size_t>(part) < parts.size() ? parts[part] : StridedPart();
  }
  // Null where the call has no such part, or one without contiguous memory.
  const std::byte* Input(const Lane& lane, std::size_t at = 0) const {
    return At(inputs, lane.input_part, lane.at + at);
  }
  std::byte* Output(const Lane& lane, std::size_t at = 0) const {
    return At(outputs, lane.output_part, lane.at + at);
  }
  template <typename Byte>
  Byte* At(std::span<Byte* const> parts, int part, std::size_t at) const {
    if (static_cast<std::size_t>(part) >= parts.size() || parts[part] == nullptr) return nullptr;
    return parts[part] + at * SizeOf(reduction.dtype);
  }

  std::span<const std::byte* const> inputs;  // By part.
  std::span<std::byte* const> outputs;
  std::span<const StridedPart> strided_inputs;  // By part, as far as there are any.
  std::span<const StridedPart> strided_outputs;
  std::byte* residual = nullptr;  // As in CallOptions.
  bool mapped = false;            // On this rank before the exchange, and on all after it.
  bool on_device = false;         // On this rank before the exchange, and on any after it.
  Reduction reduction = {DType::kBytes, ReduceOp::kSum};  // With the divisor of the final op.
};

inline void Release(Message* message) { message->link->Release(message); }

// For a message that fits no plan. Ranks that passed the same check never send one.
[[gnu::cold]] inline Status ProtocolError(int rank) {
  return {Code::kInternal,
          fmt::format("rank {} sent a message that does not belong to the call", rank),
          {rank}};
}

// Stores what a step makes of its sources.
inline void CombineSources(Reduction reduction, bool final_op,
                           std::span<const std::byte* const> sources, std::byte* out,
                           std::size_t count) {
  if (sources.size() > 1) {
    if (!final_op) reduction.divisor = 1;
    Reduce(reduction, sources, out, count);
  } else if (sources[0] != out) {
    CachedCopy(out, sources[0], count * SizeOf(reduction.dtype));
  }
}

}  // namespace plait
