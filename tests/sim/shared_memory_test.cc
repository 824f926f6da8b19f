// Executors on real shared-memory links, whose turns a seed draws. Each rank makes blocking calls
// as ProgressEngine does: by the fast path if it can, and asleep when nothing moves. A sleeper gets
// no turn until its doorbell has rung, so a lost wake-up shows as a hang.

#include <unistd.h>

#include <deque>
#include <numeric>

#include "collective/calls.h"
#include "collective/engine/executor.h"
#include "sim/seeds.h"
#include "sim/world.h"
#include "status_matchers.h"
#include "tensor/mapped_heap.h"
#include "transport/shm/link.h"

namespace plait::sim {
namespace {

struct SilentSocket final : Socket {
  Result<std::size_t> Read(std::span<const iovec> /*parts*/) override { return std::size_t{0}; }
  Result<std::size_t> Write(std::span<const iovec> /*parts*/) override { return std::size_t{0}; }
  std::size_t Unconfirmed() const override { return 0; }
  void Watch(bool /*writable*/, std::function<void()> /*ready*/) override {}
  void Unwatch() override {}
  std::string remote() const override { return ""; }
  int fd() const override { return -1; }
};

class SharedMemoryJob {
 public:
  explicit SharedMemoryJob(std::uint64_t seed)
      : world_(seed), size_(2 + static_cast<int>(seed % 3)) {
    const auto roster = std::make_shared<Roster>();
    for (int rank = 0; rank < size_; ++rank)
      roster->members.push_back({.task = rank, .global_rank = rank});
    for (int rank = 0; rank < size_; ++rank) ranks_.emplace_back(roster, rank);
    for (int a = 0; a < size_; ++a) {
      for (int b = a + 1; b < size_; ++b) Connect(a, b);
    }
    for (std::uint64_t left = 1 + world_.Draw(11); left > 0; --left) {
      const bool large = world_.Draw(11) == 0;
      lines_.push_back({world_.Draw(3) == 0, world_.Draw(1) == 0,
                        world_.Draw(large                 ? 150'000
                                    : world_.Draw(3) == 0 ? 5000
                                                          : 24),
                        world_.Draw(5) == 0 ? static_cast<int>(world_.Draw(large ? 2 : 80)) : 0});
    }
  }

  // Returns how many calls took the fast path.
  int Run() {
    while (Turn()) {
    }
    for (Rank& rank : ranks_) {
      EXPECT_EQ(rank.line, lines_.size()) << "rank " << rank.group->rank << " hangs";
      EXPECT_EQ(rank.executor.leftovers(), 0);
      rank.executor.Close(*rank.group, "", true);
      while (rank.executor.in_flight() > 0) rank.executor.Poll();
      if (rank.call != nullptr) rank.executor.Recycle(rank.call);
    }
    return fast_calls_;
  }

 private:
  // An all-reduce, with small sends around it that the next rank receives only afterwards.
  struct Line {
    bool mapped;
    bool tries_fast_path;
    std::size_t count;
    int sends;
  };
  struct Rank final : ControlPlane {
    Rank(const std::shared_ptr<Roster>& roster, int rank)
        : executor(*this, SystemClock(), roster, rank, {}),
          group(executor.AddWorld("world", Duration::max())) {}
    void RequestLink(int /*peer*/) override { ADD_FAILURE() << "all links are open"; }

    const std::shared_ptr<shm::Arena> arena = *shm::Arena::Create();
    Executor executor;
    const std::shared_ptr<GroupState> group;
    std::size_t line = 0;
    int part = 0;  // Of the line: its sends, its all-reduce, and its receives.
    Tensor data;
    Operation* call = nullptr;
    bool running = false;
    std::vector<pollfd> watches;  // While it sleeps.
  };

  void Connect(int a, int b) {
    const std::array ends = {a, b};
    const std::array shares = {*ranks_[a].arena->Grow(), *ranks_[b].arena->Grow()};
    const std::array bells = {*Doorbell::Create(), *Doorbell::Create()};
    const auto copy = [](int fd) { return Fd::Adopt(dup(fd)); };
    for (const int own : {0, 1}) {
      const int other = 1 - own;
      ranks_[ends[own]].executor.Handle(LinkEvent{
          ends[other], shm::MakeLink({std::make_unique<SilentSocket>(), ranks_[ends[own]].arena,
                                      shares[own], Doorbell(copy(bells[own].fd())),
                                      *SharedFileView::Open(copy(ranks_[ends[other]].arena->fd())),
                                      *SharedFileView::Open(copy(*MappedHeap::Get().fd())),
                                      shares[other].outbox, Doorbell(copy(bells[other].fd()))})});
    }
  }

  // Gives a turn to one of the ranks that can take it, if any can.
  bool Turn() {
    const auto first = static_cast<int>(world_.Draw(size_ - 1));
    for (int i = 0; i < size_; ++i) {
      Rank& rank = ranks_[(first + i) % size_];
      if (rank.running || rank.line == lines_.size()) continue;
      if (!rank.watches.empty() && poll(rank.watches.data(), rank.watches.size(), 0) == 0) continue;
      rank.running = true;
      ForEachLink(rank, &Link::Disarm);
      rank.watches.clear();
      rank.call == nullptr ? Begin(rank) : Continue(rank);
      rank.running = false;
      return true;
    }
    return false;
  }

  template <typename Method>
  static void ForEachLink(Rank& rank, Method method) {
    PeerTable& peers = rank.executor.peers();
    for (std::size_t i = 0; 2 * i < rank.watches.size(); ++i)
      std::invoke(method, *peers.link(peers.open()[i]), Link::Watches(&rank.watches[2 * i], 2));
  }

  void Begin(Rank& rank) {
    const Line& line = lines_[rank.line];
    const int own = rank.group->rank;
    const auto count =
        static_cast<std::int64_t>(rank.part == line.sends ? line.count : 1 + line.count % 300);
    rank.data = *Tensor::Empty(DType::kInt32, {count});
    if (!line.mapped) {
      const auto memory = std::make_shared<std::vector<int>>(count);
      rank.data = Tensor(memory->data(), DType::kInt32, {count}, {}, memory);
    }
    const std::span<int> elements = rank.data.elements<int>();
    std::iota(elements.begin(), elements.end(), rank.part > line.sends ? -1 : own + rank.part);
    const Calls calls = {own, size_, options_};
    Call call = rank.part < line.sends    ? calls.Send(rank.data, (own + 1) % size_, 0)
                : rank.part == line.sends ? calls.AllReduce(rank.data, rank.data, ReduceOp::kSum)
                                          : calls.Recv(rank.data, (own + size_ - 1) % size_, 0);
    const auto wait = [&](const auto& /*path*/) { return world_.Draw(15) > 0 && Turn(); };
    if (line.tries_fast_path && rank.executor.TryFastPath(*rank.group, call, wait)) {
      ++fast_calls_;
      return End(rank);
    }
    rank.call = *rank.executor.Submit(*rank.group, call, nullptr);
  }

  void Continue(Rank& rank) {
    const bool moved = rank.executor.Poll();
    if (rank.call->phase() == Operation::Phase::kDone) {
      EXPECT_OK(rank.call->outcome);
      rank.executor.Recycle(std::exchange(rank.call, nullptr));
      return End(rank);
    }
    if (moved || world_.Draw(1) == 0) return;
    // Others run between its last look and its falling asleep.
    if (world_.Draw(1) == 0) Turn();
    rank.watches.assign(2 * (size_ - 1), {-1, 0, 0});
    bool quiet = true;
    ForEachLink(rank, [&](Link& link, Link::Watches watches) { quiet &= link.Arm(watches); });
    if (quiet) return;
    ForEachLink(rank, &Link::Disarm);
    rank.watches.clear();
  }

  void End(Rank& rank) {
    const int sends = lines_[rank.line].sends;
    const int sender = (rank.group->rank + size_ - 1) % size_;
    const std::span<int> elements = rank.data.elements<int>();
    int wrong = 0;
    for (int i = 0; rank.part >= sends && i < std::ssize(elements); ++i) {
      wrong += elements[i] != (rank.part == sends ? size_ * (size_ - 1) / 2 + size_ * (sends + i)
                                                  : sender + rank.part - sends - 1 + i);
    }
    EXPECT_EQ(wrong, 0);
    if (++rank.part <= 2 * sends) return;
    rank.part = 0;
    ++rank.line;
  }

  World world_;
  const int size_;
  const CallOptions options_;
  std::vector<Line> lines_;
  std::deque<Rank> ranks_;
  int fast_calls_ = 0;
};

TEST(Simulator, SharedMemoryAndTheFastPathLoseNoMessageAndNoWakeUp) {
  int fast_calls = 0;
  ForEachSeed([&](std::uint64_t seed) { fast_calls += SharedMemoryJob(seed).Run(); });
  EXPECT_TRUE(Setting("SIM_SEEDS", 1000) < 100 || fast_calls > 50);
}

}  // namespace
}  // namespace plait::sim
