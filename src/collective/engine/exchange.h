// The exchange of signatures that begins every collective.
//
// Its pattern depends only on the group, because ranks that disagree would choose different
// algorithms: all pairs in a small group, recursive doubling in a large one, and where hosts have
// several ranks, doubling among one from each. A rank that has seen a disagreement flags all that
// it sends on, so at the end every rank has the same verdict. Since that takes word from everybody,
// the exchange is also a barrier.
//
// A small call's data is inline in the same messages. Its output is written only after the verdict.
// None is inline once a rank is known to have its tensors on an accelerator: all then turn to
// another plan.
#pragma once

#include <array>
#include <vector>

#include "base/scratch.h"
#include "collective/algorithms/hierarchy.h"
#include "collective/algorithms/plan.h"
#include "collective/algorithms/topology.h"
#include "collective/call.h"
#include "collective/engine/port.h"

namespace plait {

struct ExchangePattern {
  static constexpr std::size_t kMostPeers = 17 + kArityInHost;  // In a group of kMostRanks.

  explicit ExchangePattern(std::vector<Step> made);

  // The index in `peers`, or their number.
  std::size_t SlotOf(int rank) const {
    std::size_t slot = 0;
    while (slot < peers.size() && peers[slot] != rank) ++slot;
    return slot;
  }

  std::vector<Step> steps;
  std::vector<int> peers;  // Each is a source once and a target once.
};

class Exchange {
 public:
  void Start(const ExchangePattern& pattern, const Signature& signature, const Plan& plan,
             const Buffers& buffers, std::size_t already_sent);

  // Takes the message if it is the first signature from that rank.
  bool Accept(int rank, Message* message);
  void OnSent(std::uint32_t cookie) { unsent_ &= ~(1U << cookie); }

  // Returns whether the exchange has ended. Then, if agreed(), so have the inline lanes.
  bool Advance(Port& port);
  bool agreed() const { return agreed_; }
  bool all_mapped() const { return all_mapped_; }
  bool any_on_device() const { return any_on_device_; }
  const Status& error() const { return error_; }

  // Whether anything is still to come from that rank or to go to it.
  bool Needs(int rank) const;
  bool Expects(int rank) const;  // Only the first of those.
  // The ranks for whose signatures the current step waits.
  std::vector<int> Awaited() const;

  // Releases the messages.
  void Clear();

 private:
  bool inlined() const { return agreed_ && !any_on_device_; }
  bool Check(const Step& step);
  void AddBalances(const Step& step);
  void Send(const Step& step, Port& port);
  std::span<const std::byte> PayloadTo(int rank) const;
  const std::byte* PayloadFrom(int rank, std::size_t bytes);
  void StoreInlineLanes();
  Reduction DoublingReduction() const;
  void LoadAccumulator();
  void MergeAccumulator(const Step& step);
  void StoreAccumulator() const;

  const ExchangePattern* pattern_ = nullptr;
  const Plan* plan_ = nullptr;
  Buffers buffers_;
  Signature signature_;

  std::size_t step_ = 0;
  bool reached_ = false;
  bool pairwise_ = false;
  bool agreed_ = true;
  bool all_mapped_ = false;
  bool any_on_device_ = false;
  // One bit for each slot of the pattern.
  std::uint32_t received_ = 0;
  std::uint32_t issued_ = 0;
  std::uint32_t unsent_ = 0;
  std::array<Message*, ExchangePattern::kMostPeers> messages_ = {};
  Status error_;

  Scratch accumulator_;  // For Inlining::kDoubling.
  std::size_t accumulator_bytes_ = 0;
};

}  // namespace plait
