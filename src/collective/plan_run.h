// Carries out a plan, a bounded amount at a time. It keeps only counts of pieces, so its size does
// not grow with the tensor's, and it allocates nothing once it has run a plan as large.
#pragma once

#include <vector>

#include "base/fifo.h"
#include "base/scratch.h"
#include "collective/device_run.h"
#include "collective/plan.h"
#include "collective/port.h"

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
  // The ranks for which Needs holds.
  std::vector<int> Awaited() const;

  // Releases the messages.
  void Clear();

 private:
  // All counts are of pieces.
  struct LaneState {
    std::size_t pieces = 0;
    std::size_t first_step = 0;
    std::size_t loaded = 0;  // Into scratch memory, if the plan works there.
    std::size_t stored = 0;
    std::size_t scratch_at = 0;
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
  struct Piece {
    const std::byte* input;
    std::byte* output;
    std::size_t count;
  };

  std::size_t FindInflow(int rank, std::uint64_t tag) const;
  Piece PieceOf(std::size_t lane, std::size_t number) const;
  std::size_t Messages(std::size_t lane, const Step& step) const;
  std::size_t PayloadBytes(std::size_t lane, const Step& step, std::size_t number) const;
  std::size_t Sent(const Step& step, const StepState& state) const;
  std::size_t Passed(std::size_t lane, std::size_t step) const;
  std::size_t Admitted(std::size_t lane, std::size_t step) const;
  bool AdvanceLane(std::size_t lane, Port& port);
  bool AdvanceOnHost(std::size_t lane, Port& port);
  // Fills sources_, and gives the end of the step's inflows, unless a piece has yet to come.
  std::optional<std::size_t> FindSources(const Step& step, const StepState& state,
                                         const Piece& piece);
  void ReleaseSources(const StepState& state, std::size_t end);
  bool Combine(std::size_t lane, const Step& step, StepState& state, Port& port);
  bool Send(std::size_t lane, const Step& step, StepState& state, Port& port);
  bool Load(std::size_t lane);
  bool Store(std::size_t lane);
  void MarkReady(std::size_t lane);

  // In plan_run_device.cc.
  std::size_t TrackOf(const StepState& state) const { return 1 + (&state - steps_.data()); }
  std::size_t ScratchTrackOf(std::size_t lane) const { return 1 + steps_.size() + 2 * lane; }
  bool AdvanceOnDevice(std::size_t lane, Port& port);
  bool CombineOnDevice(std::size_t lane, const Step& step, const StepState& state,
                       std::size_t number);
  bool LoadOnDevice(std::size_t lane);
  bool StoreOnDevice(std::size_t lane);
  void MoveOnDevice(std::byte* to, const std::byte* from, std::size_t count, bool loads);

  const Plan* plan_ = nullptr;
  Buffers buffers_;
  DeviceRun* device_ = nullptr;
  Reduction reduction_ = {};  // In the type that travels.
  std::size_t element_bytes_ = 1;

  std::vector<LaneState> lanes_;
  std::vector<StepState> steps_;
  std::vector<Inflow> inflows_;         // Only the first by_flow_.size() are in use.
  std::vector<std::uint32_t> by_flow_;  // Indices of inflows, sorted by rank and tag.
  std::vector<Outflow> outflows_;
  Fifo<std::size_t> ready_;
  std::vector<const std::byte*> sources_;
  Scratch host_scratch_;
  std::byte* scratch_ = nullptr;

  std::size_t unfinished_lanes_ = 0;
  bool reached_ = false;
  bool revoked_ = false;
  Status error_;
};

}  // namespace plait
