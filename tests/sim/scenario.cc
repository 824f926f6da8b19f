#include "sim/scenario.h"

#include <algorithm>

#include "collective/calls.h"
#include "collective/planner.h"
#include "sim/cluster.h"

namespace plait::sim {
namespace {

enum class Fault : std::uint8_t { kNone, kKill, kFreeze, kLeave, kAbort, kMismatch };

// One call of the program, the same for all ranks.
struct Line {
  Collective kind;
  std::size_t count;
  int root;
  ReduceOp op;
  CallOptions options;
};

// One rank's making of it.
struct Attempt {
  std::vector<int> input;
  std::vector<int> output;
  std::vector<int> output_at_end;
  int completions = 0;
  Status status;
};

int Value(int rank, std::size_t line, std::size_t i) {
  return static_cast<int>(i % 1009 + line) * (rank + 3) - 500;
}

class Scenario {
 public:
  Scenario(std::uint64_t seed, int size)
      : cluster_(seed, size), world_(cluster_.world()), size_(size) {
    lines_.resize(1 + world_.Draw(7));
    for (Line& line : lines_) line = DrawLine();
    attempts_.assign(size, std::vector<Attempt>(lines_.size()));
    remaining_.assign(size, lines_.size());
    fault_ =
        size < 3 || world_.Draw(2) == 0 ? Fault::kNone : static_cast<Fault>(1 + world_.Draw(4));
    culprit_ = static_cast<int>(world_.Draw(size - 1));
    odd_line_ = world_.Draw(lines_.size() - 1);
  }

  Report Run() {
    if (!cluster_.Join()) return {"start-up did not end"};
    for (int rank = 0; rank < size_; ++rank) Schedule(rank);
    Node& culprit = cluster_.node(culprit_);
    culprit.host().After(Duration(world_.Draw(2'000'000)), [&] { Strike(culprit); });
    const auto through = [&] {
      return std::ranges::all_of(remaining_, [](std::size_t left) { return left == 0; });
    };
    // Far below the calls' deadline, which must not be what ends them.
    if (!world_.RunUntil(through, 3 * kPeerTimeout)) report_.violation = "a call hangs";
    world_.RunUntil([] { return false; }, std::chrono::milliseconds(300));
    for (int rank = 0; rank < size_; ++rank) Judge(rank);
    report_.trace = world_.trace();
    return report_;
  }

 private:
  Line DrawLine() {
    Line line = {.kind = static_cast<Collective>(1 + world_.Draw(size_ < 30 ? 8 : 3))};
    const bool large = size_ < 7 && world_.Draw(30) == 0;
    line.count = world_.Draw(large ? 300'000 : world_.Draw(3) == 0 ? 60'000 / size_ : 20);
    line.root = HasRoot(line.kind) ? static_cast<int>(world_.Draw(size_ - 1)) : 0;
    line.op = Reduces(line.kind) ? static_cast<ReduceOp>(world_.Draw(1)) : ReduceOp::kSum;
    const std::span<const Algorithm> algorithms = AlgorithmsFor(line.kind);
    if (!algorithms.empty() && size_ < 30 && world_.Draw(1) == 0) {
      line.options.algorithm = algorithms[world_.Draw(algorithms.size() - 1)];
    }
    if (line.kind == Collective::kAllReduce && line.options.algorithm == Algorithm::kRing) {
      line.options.subdivisions = static_cast<int>(world_.Draw(3));
    }
    if (world_.Draw(1) == 0) line.options.key = fmt::format("key{}", world_.Draw(3));
    return line;
  }

  // Each key, and the lack of one, keeps its order. Beyond that every rank has its own.
  void Schedule(int rank) {
    std::map<std::string, Duration> last;
    for (std::size_t line = 0; line < lines_.size(); ++line) {
      const Duration at = last[lines_[line].options.key] += 5 * world_.Delay();
      cluster_.node(rank).host().After(at, [this, rank, line] { Make(rank, line); });
    }
  }

  // Of the input and of the output, which has none if the call works in place.
  std::pair<std::size_t, std::size_t> PartsOf(Collective kind) const {
    if (kind == Collective::kAllGather || kind == Collective::kGather) return {1, size_};
    if (kind == Collective::kReduceScatter || kind == Collective::kScatter) return {size_, 1};
    if (kind == Collective::kAllToAll) return {size_, size_};
    return {1, 0};
  }

  void Make(int rank, std::size_t index) {
    Line line = lines_[index];
    if (fault_ == Fault::kMismatch && rank == culprit_ && index == odd_line_) {
      if (line.kind == Collective::kBarrier) line.kind = Collective::kAllReduce;
      ++line.count;
    }
    Attempt& attempt = attempts_[rank][index];
    const auto [inputs, outputs] = PartsOf(line.kind);
    for (std::size_t i = 0; i < inputs * line.count; ++i)
      attempt.input.push_back(Value(rank, index, i));
    attempt.output = outputs == 0 ? attempt.input : std::vector<int>(outputs * line.count);
    const Tensor in = Tensor::Of(attempt.input);
    const Tensor out = Tensor::Of(attempt.output);
    const Parts ins = in;
    const Parts outs = out;
    const Calls calls = {rank, size_, line.options};
    const std::array choices = {calls.Barrier(),
                                calls.AllReduce(out, out, line.op),
                                calls.Broadcast(out, line.root),
                                calls.AllGather(in, outs),
                                calls.Reduce(out, line.root, line.op),
                                calls.ReduceScatter(ins, out, line.op),
                                calls.Gather(in, outs, line.root),
                                calls.Scatter(ins, out, line.root),
                                calls.AllToAll(ins, outs)};
    const Call call = *std::ranges::find(choices, line.kind, &Call::kind);
    cluster_.node(rank).Start(call).OnReady([this, &attempt, rank](const Status& status) {
      ++attempt.completions;
      attempt.status = status;
      attempt.output_at_end = attempt.output;
      if (remaining_[rank] == 0) return;
      if (--remaining_[rank] == 0) OnThrough(rank);
    });
  }

  // A rank that is through may go at once, and that must fail nobody.
  void OnThrough(int rank) {
    if (fault_ != Fault::kNone || world_.Draw(1) == 0) return;
    Node& node = cluster_.node(rank);
    node.host().Post(
        [&node, politely = world_.Draw(1) == 0] { politely ? node.Leave() : node.host().Kill(); });
  }

  void Strike(Node& node) {
    if (fault_ == Fault::kKill) node.host().Kill();
    if (fault_ == Fault::kFreeze) node.host().Freeze();
    if (fault_ == Fault::kLeave) node.Leave();
    if (fault_ == Fault::kAbort) node.Abort("by the scenario");
    if (Gone(culprit_)) remaining_[culprit_] = 0;
  }

  bool Gone(int rank) const {
    return rank == culprit_ && fault_ >= Fault::kKill && fault_ <= Fault::kLeave;
  }

  int Expected(int rank, std::size_t index, std::size_t i) const {
    const Line& line = lines_[index];
    if (line.kind == Collective::kBarrier) return Value(rank, index, i);
    if (line.kind == Collective::kBroadcast) return Value(line.root, index, i);
    if (line.kind == Collective::kReduce && rank != line.root) return Value(rank, index, i);
    if (line.kind == Collective::kGather && rank != line.root) return 0;
    const auto [inputs, outputs] = PartsOf(line.kind);
    const int from = outputs > 1 ? static_cast<int>(i / line.count) : line.root;
    i = i % line.count + (inputs > 1 ? rank * line.count : 0);
    if (!Reduces(line.kind)) return Value(from, index, i);
    int sum = 0;
    for (int other = 0; other < size_; ++other) sum += Value(other, index, i);
    return line.op == ReduceOp::kMean ? sum / size_ : sum;
  }

  std::string Verdict(int rank, std::size_t index) {
    const Attempt& attempt = attempts_[rank][index];
    if (attempt.completions != 1) return fmt::format("ended {} times", attempt.completions);
    if (attempt.output != attempt.output_at_end) return "was written to after its end";
    if (!attempt.status.ok()) {
      ++report_.failures;
      const Code code = fault_ == Fault::kMismatch ? Code::kMismatch
                        : fault_ == Fault::kAbort  ? Code::kCancelled
                                                   : Code::kPeerFailed;
      const bool right = fault_ != Fault::kNone && attempt.status.code() == code &&
                         std::ranges::equal(attempt.status.ranks(), std::array{culprit_});
      return right ? "" : attempt.status.ToString();
    }
    ++report_.successes;
    if (fault_ == Fault::kMismatch && index == odd_line_) return "succeeded despite the mismatch";
    for (std::size_t i = 0; i < attempt.output.size(); ++i) {
      if (attempt.output[i] != Expected(rank, index, i)) return fmt::format("is wrong at {}", i);
    }
    return "";
  }

  void Judge(int rank) {
    if (Gone(rank)) return;
    const auto complain = [&](std::string_view what) {
      if (report_.violation.size() > 1000) return;
      report_.violation += fmt::format("\nfault {} at rank {} of {}: on rank {}, {}",
                                       static_cast<int>(fault_), culprit_, size_, rank, what);
    };
    for (std::size_t index = 0; index < lines_.size(); ++index) {
      const std::string verdict = Verdict(rank, index);
      if (verdict.empty()) continue;
      complain(fmt::format("{} \"{}\" (line {}) {}", Name(lines_[index].kind),
                           lines_[index].options.key, index, verdict));
    }
    const Executor& executor = cluster_.node(rank).executor();
    if (executor.in_flight() + executor.leftovers() > 0) complain("something is left");
  }

  // The nodes end first, and may still complete calls as they do.
  std::vector<Line> lines_;
  std::vector<std::vector<Attempt>> attempts_;
  std::vector<std::size_t> remaining_;
  Cluster cluster_;
  World& world_;
  const int size_;
  Fault fault_ = Fault::kNone;
  int culprit_ = 0;
  std::size_t odd_line_ = 0;
  Report report_;
};

}  // namespace

Report RunScenario(std::uint64_t seed, int size) {
  const std::uint64_t draw = Hash().Add(seed).value();
  return Scenario(seed, size > 0 ? size : static_cast<int>(1 + draw % (seed % 8 == 0 ? 20 : 7)))
      .Run();
}

}  // namespace plait::sim
