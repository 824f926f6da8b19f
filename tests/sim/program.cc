#include "sim/program.h"

#include <algorithm>

#include "collective/algorithms/planner.h"
#include "collective/calls.h"
#include "plait/group.h"

namespace plait::sim {
namespace {

int InputOf(int rank, std::size_t line, std::size_t i) {
  return static_cast<int>(i % 1009 + line) * (rank + 3) - 500;
}

}  // namespace

void Program::Draw(World& world, int size, bool any_source) {
  size_ = size;
  for (const std::size_t length = 1 + world.Draw(7); lines_.size() < length;) {
    if (lines_.empty() || size == 1 || world.Draw(4) > 0) {
      // The calls that link every pair would make a large job slow.
      lines_.push_back(DrawLine(world, static_cast<Collective>(1 + world.Draw(size < 30 ? 8 : 4))));
      continue;
    }
    Line line = DrawLine(world, Collective::kSend);
    line.root = 1 + static_cast<int>(world.Draw(size - 2));
    line.options = {};
    lines_.push_back(line);
    line.kind = Collective::kRecv;
    line.any_source = any_source && world.Draw(1) == 0;
    lines_.push_back(line);
  }
  attempts_.assign(size, std::vector<Attempt>(lines_.size()));
}

Program::Line Program::DrawLine(World& world, Collective kind) const {
  Line line = {.kind = kind};
  const bool large = size_ < 6 && world.Draw(80) == 0;
  const bool medium = world.Draw(IsTransfer(kind) ? 3 : 7) == 0;
  const int share = kind == Collective::kAllReduce || size_ < 30 ? size_ : size_ * size_ / 8;
  line.count = world.Draw(large ? 300'000 : medium ? 60'000 / share : 20);
  line.root = HasRoot(kind) ? static_cast<int>(world.Draw(size_ - 1)) : 0;
  line.op = Reduces(kind) ? static_cast<ReduceOp>(world.Draw(1)) : ReduceOp::kSum;
  const std::span<const Algorithm> algorithms = AlgorithmsFor(kind);
  if (!algorithms.empty() && size_ < 30 && world.Draw(1) == 0) {
    line.options.algorithm = algorithms[world.Draw(algorithms.size() - 1)];
  }
  if (kind == Collective::kAllReduce && line.options.algorithm == Algorithm::kRing) {
    line.options.subdivisions = static_cast<int>(world.Draw(3));
  }
  if (world.Draw(1) == 0) line.options.key = fmt::format("key{}", world.Draw(3));
  return line;
}

void Program::Spoil(World& world, int rank) {
  odd_rank_ = rank;
  odd_line_ = world.Draw(lines_.size() - 1);
  while (IsTransfer(lines_[odd_line_].kind)) --odd_line_;
}

// Each key, and the lack of one, keeps its order. Beyond that every rank has its own.
void Program::Schedule(Process& process, GroupState& group, Duration delay,
                       std::function<void()> through) {
  const auto left = std::make_shared<std::pair<std::size_t, std::function<void()>>>(
      lines_.size(), std::move(through));
  std::map<std::string, Duration> last;
  for (std::size_t index = 0; index < lines_.size(); ++index) {
    const Line& line = lines_[index];
    const std::string stream = IsTransfer(line.kind) ? std::to_string(index) : line.options.key;
    const Duration at = last[stream] += 5 * process.main().world().Delay();
    process.main().After(delay + at, [this, &process, &group, index, left] {
      Attempt& attempt = attempts_[group.rank][index];
      attempt.made = process.main().Now();
      Make(process.first(), group, index).OnReady([&attempt, &process, left](const Status& status) {
        ++attempt.completions;
        attempt.status = status;
        attempt.ended = process.main().Now();
        attempt.output_at_end = attempt.output;
        if (--left->first == 0) process.main().Post(left->second);
      });
    });
  }
}

// Of the input and of the output, which has none if the call works in place.
std::pair<std::size_t, std::size_t> Program::PartsOf(Collective kind) const {
  if (kind == Collective::kAllGather || kind == Collective::kGather) return {1, size_};
  if (kind == Collective::kReduceScatter || kind == Collective::kScatter) return {size_, 1};
  if (kind == Collective::kAllToAll) return {size_, size_};
  return {1, 0};
}

Future<> Program::Make(Runtime& node, GroupState& group, std::size_t index) {
  const int rank = group.rank;
  Line line = lines_[index];
  if (rank == odd_rank_ && index == odd_line_) {
    if (line.kind == Collective::kBarrier) line.kind = Collective::kAllReduce;
    ++line.count;
  }
  Attempt& attempt = attempts_[rank][index];
  const auto [inputs, outputs] = PartsOf(line.kind);
  attempt.input.resize(inputs * line.count);
  for (std::size_t i = 0; i < attempt.input.size(); ++i) attempt.input[i] = InputOf(rank, index, i);
  attempt.output = outputs == 0 ? attempt.input : std::vector<int>(outputs * line.count);
  const Tensor in = Tensor::Of(attempt.input);
  const Tensor out = Tensor::Of(attempt.output);
  const Parts ins = in;
  const Parts outs = out;
  const Calls calls = {rank, size_, line.options};
  const int source = line.any_source ? kAnySource : (rank + size_ - line.root) % size_;
  const auto tag = static_cast<int>(index);
  const std::array choices = {calls.Barrier(),
                              calls.AllReduce(out, out, line.op),
                              calls.Broadcast(out, line.root),
                              calls.AllGather(in, outs),
                              calls.Reduce(out, line.root, line.op),
                              calls.ReduceScatter(ins, out, line.op),
                              calls.Gather(in, outs, line.root),
                              calls.Scatter(ins, out, line.root),
                              calls.AllToAll(ins, outs),
                              calls.Send(out, (rank + line.root) % size_, tag),
                              calls.Recv(out, source, tag - 1)};
  return node.Start(group, *std::ranges::find(choices, line.kind, &Call::kind));
}

int Program::Expected(int rank, std::size_t index, std::size_t i) const {
  const Line& line = lines_[index];
  if (line.kind == Collective::kBarrier || line.kind == Collective::kSend)
    return InputOf(rank, index, i);
  if (line.kind == Collective::kRecv)
    return InputOf((rank + size_ - line.root) % size_, index - 1, i);
  if (line.kind == Collective::kBroadcast) return InputOf(line.root, index, i);
  if (line.kind == Collective::kReduce && rank != line.root) return InputOf(rank, index, i);
  if (line.kind == Collective::kGather && rank != line.root) return 0;
  const auto [inputs, outputs] = PartsOf(line.kind);
  const int from = outputs > 1 ? static_cast<int>(i / line.count) : line.root;
  i = i % line.count + (inputs > 1 ? rank * line.count : 0);
  if (!Reduces(line.kind)) return InputOf(from, index, i);
  int sum = 0;
  for (int other = 0; other < size_; ++other) sum += InputOf(other, index, i);
  return line.op == ReduceOp::kMean ? sum / size_ : sum;
}

std::string Program::Name(std::size_t line) const {
  return fmt::format("{} \"{}\" (line {})", plait::Name(lines_[line].kind),
                     lines_[line].options.key, line);
}

std::string Program::Flaw(int rank, std::size_t index) const {
  const Attempt& attempt = attempts_[rank][index];
  if (attempt.completions != 1) return fmt::format("ended {} times", attempt.completions);
  if (attempt.output != attempt.output_at_end) return "was written to after its end";
  if (!attempt.status.ok()) return "";
  if (odd_rank_ >= 0 && index == odd_line_) return "succeeded despite the mismatch";
  for (std::size_t i = 0; i < attempt.output.size(); ++i) {
    if (attempt.output[i] != Expected(rank, index, i)) return fmt::format("is wrong at {}", i);
  }
  return "";
}

}  // namespace plait::sim
