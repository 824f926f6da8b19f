#include "calls/agent.h"

#include <gmock/gmock.h>

#include <future>

#include "status_matchers.h"

namespace plait::calls {
namespace {

// A request's name is a number. It is answered with its buffer, by way of so many nested calls.
class Worker {
 public:
  Worker(int rank, int size)
      : agent(*Agent::Create({std::to_string(rank), rank, size, 2})), next_((rank + 1) % size) {}
  ~Worker() {
    agent->Close("");
    for (std::size_t joined = 0;; ++joined) {
      MutexLock lock(mutex_);
      if (joined == threads_.size()) return;
      std::thread thread = std::move(threads_[joined]);
      lock.unlock();
      thread.join();
    }
  }

  void AddThread() {
    const MutexLock lock(mutex_);
    threads_.emplace_back([this] {
      while (std::optional<Work> work = agent->Next(true)) Do(*work);
    });
  }

  Envelope Call(int hops, std::string_view text) {
    const std::uint64_t call = ++calls_;
    Envelope request = {
        .kind = Envelope::Kind::kRequest, .call = call, .name = std::to_string(hops)};
    request.buffers.emplace_back(text.data(), text.size());
    EXPECT_OK(agent->Call(next_, std::move(request), 0, {}));
    return std::move(agent->TakeResponse(call, kNever, true)->envelope);
  }

  const std::shared_ptr<Agent> agent;

 private:
  void Do(Work& work) {
    if (work.needs_thread) AddThread();
    if (work.kind != Work::Kind::kRequest) return;
    const int hops = std::stoi(work.envelope.name);
    Envelope response =
        hops == 0 ? std::move(work.envelope) : Call(hops - 1, work.envelope.buffers[0].text());
    agent->Reply(work.number, std::move(response), 0, false);
  }

  const PeerId next_;
  std::atomic<std::uint64_t> calls_{0};
  Mutex mutex_;
  std::vector<std::thread> threads_ PLAIT_GUARDED_BY(mutex_);
};

class AgentTest : public testing::Test {
 protected:
  void SetUp() override {
    std::vector<std::string> cards;
    cards.reserve(3);
    for (int rank = 0; rank < 3; ++rank)
      cards.push_back(workers.emplace_back(std::make_unique<Worker>(rank, 3))->agent->card());
    for (PeerId rank = 0; rank < 3; ++rank) ASSERT_OK(workers[rank]->agent->Join(cards, rank));
    for (const auto& worker : workers) {
      ASSERT_OK(*worker->agent->AwaitJoined(kNever));
      worker->AddThread();
    }
  }

  std::vector<std::unique_ptr<Worker>> workers;
};

TEST_F(AgentTest, NestedCallsFromManyThreadsOutnumberThePool) {
  std::vector<std::future<void>> callers;
  callers.reserve(9);
  for (int caller = 0; caller < 9; ++caller) {
    callers.push_back(std::async(std::launch::async, [&, caller] {
      for (int call = 0; call < 60; ++call) {
        const std::string text(call * call, static_cast<char>(caller));
        const Envelope response = workers[caller % 3]->Call(call % 10, text);
        ASSERT_OK(response.error);
        EXPECT_EQ(response.buffers.at(0).text(), text);
      }
    }));
  }
}

TEST_F(AgentTest, AWorkerThatLeavesFailsTheCallsThatNeedIt) {
  auto caller = std::async(std::launch::async, [&] {
    Status outcome;
    while (outcome.ok()) outcome = workers[0]->Call(1, "text").error;
    return outcome;
  });
  ASSERT_OK(workers[1]->Call(0, "").error);
  workers[2]->agent->Close("it is tired");
  EXPECT_THAT(std::string(caller.get().message()),
              testing::ContainsRegex("worker \"2\" .* left: it is tired"));
  EXPECT_OK(workers[0]->Call(0, "").error);
}

}  // namespace
}  // namespace plait::calls
