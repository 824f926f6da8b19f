// Carries out a plan, a bounded amount at a time. It keeps only counts of pieces, so its size does
// not grow with the tensor's, and it allocates nothing once it has run a plan as large.
#pragma once

#include <vector>

#include "base/fifo.h"
#include "base/scratch.h"
#include "collective/algorithms/plan.h"
#include "collective/engine/packing.h"
#include "collective/engine/partials.h"
#include "collective/engine/port.h"
#include "tensor/device_run.h"

namespace plait {

class PlanRun {
 public:
  // The plan must last until Clear. So must `device`, which is for buffers that are there.
  void Start(const Plan& plan, const Buffers& buffers, DeviceRun* device = nullptr);

  // Takes any piece. One that fits no flow sets error().
  bool Accept(int rank, Message* message);
  // Where a piece that is only to be copied will end up, or null.
  std::byte* PlaceFor(int rank, const Header& header) const;
  void OnSent(std::uint32_t cookie);

  // Moves each lane that can move by a piece a step. Returns whether to call again without news.
  bool Advance(Port& port);
  // Whether all pieces have been combined and handed to the links.
  bool issued_all() const { return unfinished_lanes_ == 0; }
  const Status& error() const { return error_; }

  // Whether anything is still to come from that rank or to go to it.
  bool Needs(int rank) const;
  bool Expects(int rank) const;  // Only the first of those.
  // The ranks for which Needs holds.
  std::vector<int> Awaited() const;

  // Releases the messages.
  void Clear();

 private:
  // All counts are of pieces.
  struct LaneState {
    std::size_t pieces = 0;
    std::size_t first_step = 0;
    std::optional<std::size_t> scratch_at;
    std::size_t first_slot = 0;  // Of a window of them, if a step compresses. At most one does.
    Packing packing;
    bool ready = false;
    bool finished = false;
  };
  struct StepState {
    std::size_t combined = 0;
    std::size_t issued = 0;
    std::size_t first_inflow = 0;
    std::size_t first_outflow = 0;
  };
  struct Inflow {
    int rank = 0;
    std::uint32_t tag = 0;
    std::uint32_t lane = 0;
    std::uint32_t step = 0;
    std::size_t received = 0;
    Fifo<Message*> held;
  };
  struct Outflow {
    int rank = 0;
    std::uint32_t lane = 0;
    std::size_t messages = 0;
    std::size_t sent = 0;
  };
  // Where a compressed piece lies in scratch memory until it has been sent.
  struct Slot {
    std::size_t at = 0;
    std::size_t bytes = 0;
  };
  struct Piece {
    const std::byte* input;
    std::byte* output;
    std::byte* partial;  // In scratch memory, or the output.
    std::size_t count;
  };

  std::size_t FindInflow(int rank, std::uint64_t tag) const;
  Piece PieceOf(std::size_t lane, std::size_t number) const;
  std::size_t Messages(std::size_t lane, const Step& step) const;
  bool Fits(const Step& step, const Piece& piece, std::size_t payload_bytes) const;
  bool Lends(std::size_t lane, const Step& step) const {
    return step.lend && !(plan_->in_scratch && step.gives_partial()) && !lanes_[lane].packing;
  }
  static std::byte* ResultOf(const Step& step, const Piece& piece) {
    return step.gives_partial() ? piece.partial : piece.output;
  }
  std::size_t ResultBytes(const Step& step, const Piece& piece) const;
  std::size_t Sent(const Step& step, const StepState& state) const;
  std::size_t Passed(std::size_t lane, std::size_t step) const;
  std::size_t Admitted(std::size_t lane, std::size_t step) const;
  bool AdvanceLane(std::size_t lane, Port& port);
  bool AdvanceOnHost(std::size_t lane, Port& port);
  // Fills sources_ and wide_, and gives the end of the step's inflows, unless a piece has yet to
  // come.
  std::optional<std::size_t> FindSources(const Step& step, const StepState& state,
                                         const Piece& piece);
  void ReleaseSources(const StepState& state, std::size_t end);
  bool Combine(std::size_t lane, const Step& step, StepState& state, Port& port);
  void Merge(const Step& step, const Piece& piece, Team& team);
  void Copy(std::size_t lane, const Step& step, const Piece& piece, PeerTable& peers) const;
  bool Send(std::size_t lane, const Step& step, StepState& state, Port& port);
  void MarkReady(std::size_t lane);

  // In plan_run_compressed.cc.
  void AddSlots(const Lane& lane, std::size_t& scratch_bytes);
  Slot& SlotOf(std::size_t lane, std::size_t number) {
    return slots_[lanes_[lane].first_slot + number % plan_->window];
  }
  // Does nothing, and returns false, if no source has come compressed.
  bool MergeCompressed(const Step& step, const StepState& state, const Piece& piece);
  void CompressResult(std::size_t lane, const Step& step, std::size_t number, const Piece& piece);

  // In plan_run_device.cc.
  std::size_t TrackOf(const StepState& state) const { return 1 + (&state - steps_.data()); }
  bool AdvanceOnDevice(std::size_t lane, Port& port);
  bool CombineOnDevice(std::size_t lane, const Step& step, const StepState& state,
                       std::size_t number);

  const Plan* plan_ = nullptr;
  Buffers buffers_;
  DeviceRun* device_ = nullptr;
  Partials partials_;  // If the plan widens.
  std::size_t element_bytes_ = 1;
  std::size_t partial_bytes_ = 1;  // Of an element of a partial result.

  std::vector<LaneState> lanes_;
  std::vector<StepState> steps_;
  std::vector<Inflow> inflows_;         // Only the first by_flow_.size() are in use.
  std::vector<std::uint32_t> by_flow_;  // Indices of inflows, sorted by rank and tag.
  std::vector<Outflow> outflows_;
  Fifo<std::size_t> ready_;
  std::vector<const std::byte*> sources_;
  std::vector<bool> wide_;  // By source, if the plan widens.
  std::vector<Slot> slots_;
  std::vector<std::span<const std::byte>> compressed_sources_;
  Scratch host_scratch_;
  std::byte* scratch_ = nullptr;

  std::size_t unfinished_lanes_ = 0;
  bool reached_ = false;
  bool revoked_ = false;
  Status error_;
};

}  // namespace plait
