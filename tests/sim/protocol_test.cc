// One side of the stream against a scripted other.

#include <gtest/gtest.h>

#include "sim/fleet.h"
#include "sim/random_function.h"
#include "sim/seeds.h"
#include "status_matchers.h"

namespace plait::sim {
namespace {

using eager::Entry;
using eager::RefPtr;
using eager::Reply;

// A client whose worker is the test.
class ScriptedWorker : public testing::Test, eager::Dialer {
 protected:
  ScriptedWorker() {
    client.Join("/job:w/task:0", "there", nullptr);
    events->OnReply({true, eager::Welcome{"/job:w/task:0", "there", 1, 2, {.incarnation = 1}}});
    requests.clear();
  }

  RefPtr Issue(std::optional<Duration> timeout = {}) {
    return client.Run("exp", {1.0}, {}, {{}, timeout})[0];
  }
  static Entry Good(const RefPtr& ref, int device = 0) {
    return {ref->op->id, false, {}, {{DType::kFloat64, device}}};
  }
  void Answer(std::vector<Entry> entries) { events->OnReply({true, {}, std::move(entries)}); }
  void Pass(Duration time) {
    world.RunUntil([] { return false; }, time);
  }

  World world{1};
  PollingHost host{world};
  std::vector<eager::Request> requests;
  eager::Stream::Events* events = nullptr;
  eager::Client client{
      host.host, host.platform(), *this, {{}, "here", std::chrono::hours(1), {}}, [] {}};

 private:
  struct Recorder final : eager::Stream {
    explicit Recorder(std::vector<eager::Request>& out) : written(out) {}
    bool writable() const override { return true; }
    void Write(eager::Request request) override { written.push_back(std::move(request)); }
    void Ping(std::uint64_t /*context*/) override {}
    std::vector<eager::Request>& written;
  };

  std::unique_ptr<eager::Stream> Dial(const std::string& /*address*/,
                                      eager::Stream::Events& heard) override {
    events = &heard;
    return std::make_unique<Recorder>(requests);
  }
};

TEST_F(ScriptedWorker, OpsGoAtOnceUntilTheStreamIsBusyAndThenInOneBatch) {
  eager::Refs refs;
  for (int i = 0; i < 50; ++i) refs.push_back(Issue());
  ASSERT_EQ(requests.size(), 2);
  client.Cancel(refs[10]->op);
  Answer({Good(refs[0], 1)});
  ASSERT_EQ(requests.size(), 3);
  EXPECT_EQ(requests[2].items.size(), 48);
  EXPECT_TRUE(std::holds_alternative<eager::Cancel>(requests[2].items[8].body)) << "it was sent";
  EXPECT_EQ(refs[0]->op->outputs[0].device, 1);
}

TEST_F(ScriptedWorker, TooFewShapesAreAProtocolError) {
  const RefPtr ref = Issue();
  const RefPtr next = Issue();
  Answer({{ref->op->id}});
  for (const RefPtr& each : {ref, next}) {
    EXPECT_TRUE(FailedWith(each->op->error, Code::kPeerFailed,
                           {"/job:w/task:0", "one shape for each output"}));
  }
}

TEST_F(ScriptedWorker, TooFewEntriesAreOneToo) {
  const RefPtr ref = Issue();
  Answer({});
  EXPECT_TRUE(FailedWith(ref->op->error, Code::kPeerFailed, {"one entry for each item"}));
}

TEST_F(ScriptedWorker, AReplyAfterTheDeadlineIsDiscardedAndTheOutputStillReleased) {
  RefPtr ref = Issue(std::chrono::seconds(1));
  Pass(std::chrono::seconds(2));
  EXPECT_EQ(std::get<eager::Cancel>(requests.back().items[0].body).item, ref->op->id);
  Answer({Good(ref)});
  EXPECT_TRUE(FailedWith(client.Check(*ref), Code::kDeadlineExceeded));
  const eager::HandleId handle = std::exchange(ref, nullptr)->place.handle;
  Pass(std::chrono::seconds(1));
  EXPECT_EQ(std::get<eager::Release>(requests.back().items[0].body).handle, handle);
}

TEST_F(ScriptedWorker, ADerivedErrorThatComesFirstDoesNotHideItsRoot) {
  const RefPtr first = Issue();
  const RefPtr second = client.Run("exp", {first}, {}, {})[0];
  Answer({{first->op->id, true}});
  Answer({{second->op->id, false, {Code::kCancelled, "an echo", {}, true}}});
  events->OnReply({.finished = {{first->op->id, false, {Code::kInternal, "the root"}}}});
  EXPECT_TRUE(FailedWith(second->op->error, Code::kInternal, {"the root"}));
}

// Whatever a worker accepts must run without harm, and be freed when it is given up.
TEST(ScriptedClient, DamagedGraphsAreRefusedOrRunSafely) {
  struct Tally final : eager::ReplyWriter {
    void Write(Reply reply) override {
      for (const auto* entries : {&reply.entries, &reply.finished}) {
        for (const Entry& entry : *entries) {
          if (entry.id == 1 && !entry.pending) ++(entry.error.ok() ? accepted : refused);
        }
      }
    }
    void End(const Status& status) override { ADD_FAILURE() << status.ToString(); }
    int accepted = 0;
    int refused = 0;
  } tally;
  ForEachSeed([&](std::uint64_t seed) {
    World world(seed);
    SimWorker host(world, "/job:w/task:0", "host", 1);
    graph::Graph graph = RandomFunction::Draw(world).Build(2, {""})->impl()->draft->graph;
    const auto small = [&](std::size_t most) { return static_cast<int>(world.Draw(most + 1)) - 1; };
    for (int damage = small(2) + 2; damage > 0; --damage) {
      graph::Node& node = graph.nodes[world.Draw(graph.nodes.size() - 1)];
      const std::uint64_t how = world.Draw(6);
      if (how == 0) node.kind = static_cast<graph::Kind>(world.Draw(graph::kKindCount));
      if (how == 1) node.controls.push_back(small(graph.nodes.size()));
      if (how == 2) node.invariant = !node.invariant;
      if (how == 3) (small(1) == 0 ? node.frame : node.number) = small(3);
      if (how == 4) node.outputs = small(3);
      if (how > 4 && !node.inputs.empty()) node.inputs.back() = {small(graph.nodes.size()), 0};
    }
    const std::vector<std::uint64_t> elements = {3, 3};
    const eager::Input tensor = {.constant = *Value::Copy(nullptr, Tensor::Of(elements))};
    const eager::Input variable = {{2}};
    const auto context = host.worker.Accept(tally);
    context->Take({eager::Opening{.context = 1},
                   {{1, 0, 1, false, eager::Register{{{0, graph}}}},
                    {2, 0, 1, false, eager::RunOp{"variable", {tensor}}},
                    {3, 0, 4, false,
                     eager::RunFunction{1, {tensor, tensor, variable, variable, variable}}}}});
    // The damage may have made a loop endless, and a small op takes no simulated time.
    world.RunUntil([left = 200]() mutable { return --left == 0; }, kSilence);
    context->End({}, true);
    world.RunUntil([] { return false; }, kSilence);
    EXPECT_EQ(host.worker.Stats().live_bytes, 0);
  });
  EXPECT_TRUE(tally.accepted + tally.refused < 100 || (tally.accepted > 10 && tally.refused > 10));
}

}  // namespace
}  // namespace plait::sim
