// Random eager programs and random functions on simulated clusters, with and without faults.

#include <gtest/gtest.h>

#include <algorithm>

#include "base/log.h"
#include "sim/fleet.h"
#include "sim/random_function.h"
#include "sim/seeds.h"
#include "status_matchers.h"

namespace plait::sim {
namespace {

using eager::RefPtr;

// A seeded cluster, and a fault that strikes one of its workers at some point.
class Trial {
 public:
  explicit Trial(std::uint64_t seed)
      : world(seed),
        workers(2 + Draw(3)),
        fleet(world, workers, 1 + Draw(2)),
        victim(Draw(workers)) {
    // Now and then too large to be sent inline, to be pushed, and to run on the scheduler.
    length = Draw(40) == 0 ? 33'000 : 1 + Draw(3);
    for (const auto& device : client().directory().devices) devices.push_back(device.text);
    SetLogLevel(LogLevel::kError);
  }

  int Draw(int count) { return static_cast<int>(world.Draw(count - 1)); }
  eager::Client& client() { return fleet.client(); }
  eager::IssueOptions Anywhere() {
    return {*DeviceName::Parse(devices[Draw(static_cast<int>(devices.size()))])};
  }

  RefPtr Upload(std::uint64_t number, const eager::IssueOptions& how) {
    const std::vector<std::uint64_t> elements(length, number);
    return client().Upload(*Value::Copy(nullptr, Tensor::Of(elements)), how);
  }

  void Pause(Duration time) {
    world.RunUntil([] { return false; }, time);
  }

  void ScheduleFault() {
    fault = static_cast<Fleet::Fault>(1 + Draw(Fleet::kFaultCount - 1));
    world.At(world.now() + Duration(world.Draw(Draw(2) == 0 ? 500'000 : 5'000'000)),
             [this] { fleet.Inflict(fault, victim); });
  }

  // A cut between two workers can be blamed on either, but both are named.
  bool Blames(const Status& status) {
    const std::string& task = fleet.worker(victim).task;
    return fault != Fleet::Fault::kNone && status.code() == Code::kPeerFailed &&
           !status.derived() && status.message().find(task) != std::string_view::npos &&
           (status.task() == task || fault == Fleet::Fault::kCutFromOthers ||
            fault == Fleet::Fault::kCutOff);
  }

  testing::AssertionResult Holds(const Result<Value>& value, std::uint64_t number) const {
    if (!value.ok()) return testing::AssertionFailure() << value.status().ToString();
    const auto elements = (*value)->elements<std::uint64_t>();
    if (std::ranges::count(elements, number) == length && std::ssize(elements) == length) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "expected " << number << ", got " << elements[0];
  }

  // Nothing is left where the fault has not struck, and after it every pair of workers works.
  void ExpectRecovery() {
    Pause(std::chrono::milliseconds(10));  // The fault has come by then.
    ASSERT_EQ(fleet.Leftovers(), "");
    ASSERT_TRUE(fleet.Mend(victim));
    RefPtr ref = Upload(7, Anywhere());
    for (const std::string& device : devices)
      ref = client().Copy(ref, {*DeviceName::Parse(device)});
    ASSERT_TRUE(Holds(fleet.Fetch(std::exchange(ref, nullptr)), 7));
    ASSERT_EQ(fleet.Leftovers(), "");
  }

  World world;
  const int workers;
  Fleet fleet;
  const int victim;
  std::int64_t length;
  std::vector<std::string> devices;
  Fleet::Fault fault = Fleet::Fault::kNone;
};

// What the client holds, and what a serial run says of it.
struct Known {
  RefPtr ref;
  Number number;      // Nothing if it comes of a division by zero.
  bool at_risk;       // It, or something before it, was cancelled or had a short deadline.
  bool number_known;  // A variable's is not, once an update of it was at risk.
  std::vector<eager::OpPtr> sources;
};

void RunEagerProgram(Trial& trial) {
  eager::Client& client = trial.client();
  const auto upload = [&] {
    const std::uint64_t number = trial.Draw(3);
    return Known{trial.Upload(number, trial.Anywhere()), number, false, true};
  };
  std::vector<Known> held = {upload()};
  Known variable = upload();
  variable.ref = client.Run("variable", {variable.ref}, {}, trial.Anywhere())[0];
  const auto check = [&](const Known& known) {
    const Result<Value> value = trial.fleet.Fetch(known.ref);
    const Code code = value.status().code();
    if (trial.Blames(value.status())) return;
    if (known.at_risk && (code == Code::kCancelled || code == Code::kDeadlineExceeded)) return;
    if (!known.number_known) return;
    if (!known.number) {
      ASSERT_TRUE(FailedWith(value.status(), Code::kInvalidArgument, {"remainder on", "by zero"}));
      return;
    }
    ASSERT_TRUE(trial.Holds(value, *known.number));
    for (const eager::OpPtr& source : known.sources) ASSERT_OK(source->error);
  };

  for (int left = trial.Draw(60); left > 0 && !testing::Test::HasFailure(); --left) {
    const auto pick = [&] { return held.begin() + trial.Draw(static_cast<int>(held.size())); };
    const Known a = *pick();
    const Known b = *pick();
    eager::IssueOptions how = trial.Anywhere();
    Known made = {
        nullptr, {}, a.at_risk || b.at_risk, a.number_known && b.number_known, {a.ref->op}};
    if (trial.Draw(12) == 0) how.timeout = trial.world.Delay() * 4;
    const bool both = a.number && b.number;
    switch (trial.Draw(9)) {
      case 0:
        made = upload();
        break;
      case 1:
        made.ref = client.Copy(a.ref, how);
        made.number = a.number;
        break;
      case 2:
        made.ref = client.Run("remainder", {a.ref, b.ref}, {}, how)[0];
        if (both && *b.number != 0) made.number = *a.number % *b.number;
        break;
      case 3:
        client.Run("assign_add", {variable.ref, a.ref}, {}, {});
        *variable.number += a.number.value_or(0);
        variable.number_known &= !a.at_risk && a.number_known && trial.fault == Fleet::Fault::kNone;
        break;
      case 4:
        made = variable;
        made.ref = client.Run("identity", {variable.ref}, {}, how)[0];
        break;
      case 5:
        check(a);
        break;
      case 6:
        if (held.size() > 1) held.erase(pick());
        break;
      default:
        made.ref = client.Run("add", {a.ref, b.ref}, {}, how)[0];
        if (both) made.number = *a.number + *b.number;
    }
    if (trial.Draw(3) == 0) trial.Pause(trial.world.Delay());
    if (!made.ref) continue;
    made.at_risk |= how.timeout.has_value();
    if (trial.Draw(12) == 0) {
      made.at_risk = true;
      trial.fleet.client_host().After(trial.world.Delay() * trial.Draw(4),
                                      [&client, op = made.ref->op] { client.Cancel(op); });
    }
    held.push_back(std::move(made));
  }
  check(variable);
  for (const Known& known : held) check(known);
}

// Calls the function twice at once, and compares results, deadness and variables.
void RunFunction(Trial& trial, const RandomFunction& random,
                 const std::vector<std::string>& devices, bool fuse) {
  eager::Client& client = trial.client();
  const Result<Function> function = random.Build(trial.length, devices);
  ASSERT_OK(function.status());
  const auto somewhere = [&] {
    return devices.size() > 1 ? trial.Anywhere()
                              : eager::IssueOptions{*DeviceName::Parse(devices[0])};
  };
  std::vector<std::uint64_t> expected_variables = {3, 4, 5};
  eager::Refs variables;
  for (const std::uint64_t number : expected_variables) {
    variables.push_back(client.Run("variable", {trial.Upload(number, somewhere())}, {}, {})[0]);
  }
  std::vector<Number> expected;
  eager::Refs results;
  const eager::IssueOptions how = {devices.size() > 1 ? DeviceName() : somewhere().device};
  for (const std::uint64_t first : {1, 6}) {
    eager::Operands arguments = {trial.Upload(first, somewhere()), trial.Upload(7, somewhere())};
    arguments.insert(arguments.end(), variables.begin(), variables.end());
    Function::Impl& impl = *function->impl();
    const Result<std::vector<int>> placed = client.Bind(*impl.draft, arguments, how);
    const auto instance = placed.ok() ? impl.Instantiate(client.context(), *client.cluster_view(),
                                                         *placed, how.device, fuse)
                                      : placed.status();
    for (RefPtr& ref : client.Call(impl.draft, instance, arguments, how, false).second)
      results.push_back(std::move(ref));
    for (const Number number : random.Interpret({first, 7}, expected_variables))
      expected.push_back(number);
  }
  ASSERT_TRUE(trial.fleet.Sync());
  results.insert(results.end(), variables.begin(), variables.end());
  expected.insert(expected.end(), expected_variables.begin(), expected_variables.end());
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Result<Value> value = trial.fleet.Fetch(results[i]);
    // After a failed call, a variable may have had some of its updates.
    if (trial.Blames(value.status())) return;
    ASSERT_TRUE(expected[i] ? trial.Holds(value, *expected[i])
                            : FailedWith(value.status(), Code::kInvalidArgument, {"is dead"}))
        << "result " << i << " on " << devices.size() << " devices, fused " << fuse;
  }
}

TEST(Remote, EagerProgramsAgreeWithASerialRun) {
  ForEachSeed([](std::uint64_t seed) {
    Trial trial(seed);
    RunEagerProgram(trial);
    ASSERT_EQ(trial.fleet.Leftovers(), "");
  });
}

TEST(Remote, EagerProgramsWithAFaultEndNameItAndLeaveNothing) {
  ForEachSeed([](std::uint64_t seed) {
    Trial trial(seed);
    trial.ScheduleFault();
    RunEagerProgram(trial);
    trial.ExpectRecovery();
  });
}

TEST(Remote, FunctionsAgreeOnOneDevicePartitionedAndFused) {
  ForEachSeed([](std::uint64_t seed) {
    Trial trial(seed);
    const RandomFunction random = RandomFunction::Draw(trial.world);
    RunFunction(trial, random, {trial.devices[0]}, false);
    RunFunction(trial, random, trial.devices, false);
    RunFunction(trial, random, trial.devices, true);
    ASSERT_EQ(trial.fleet.Leftovers(), "");
  });
}

TEST(Remote, FunctionsWithAFaultEndNameItAndLeaveNothing) {
  ForEachSeed([](std::uint64_t seed) {
    Trial trial(seed);
    const RandomFunction random = RandomFunction::Draw(trial.world);
    trial.ScheduleFault();
    RunFunction(trial, random, trial.devices, seed % 2 == 0);
    trial.ExpectRecovery();
  });
}

// The other worker is pulling a large value, and so may hear of the failure before the client does.
TEST(Remote, TheRootOfAFailedCallWinsOverWhatItCausesElsewhere) {
  GraphBuilder graph("f");
  const Symbol large = graph.Add("fill", {1}, {{"shape", 40'000}}, {"/task:0"});
  const Function function =
      *graph.Finish({graph.Add("sum", {large}, {}, {"/task:1"}),
                     graph.Add("gather", {large, graph.Add("sum", {large})})});
  ForEachSeed([&](std::uint64_t seed) {
    Trial trial(seed);
    eager::Client& client = trial.client();
    const auto instance =
        function.impl()->Instantiate(client.context(), *client.cluster_view(), {}, {}, true);
    const RefPtr sum = client.Call(function.impl()->draft, instance, {}, {}, false).second[0];
    const Status error = trial.fleet.Fetch(sum).status();
    {
      auto& impl = *function.impl();
      const MutexLock lock(impl.mutex);
      impl.instances.clear();
    }
    ASSERT_TRUE(FailedWith(error, Code::kInvalidArgument, {"gather#", "out of range"}));
    ASSERT_EQ(error.task(), "/job:worker/task:0");
  });
}

TEST(Remote, AClientThatVanishesLeavesNothingAfterItsLease) {
  ForEachSeed([](std::uint64_t seed) {
    Trial trial(seed);
    eager::Refs held = {trial.Upload(1, trial.Anywhere())};
    for (int i = 0; i < 20; ++i) {
      held.push_back(
          trial.client().Run("add", {held.back(), held.front()}, {}, trial.Anywhere())[0]);
    }
    trial.Pause(trial.world.Delay() * trial.Draw(20));
    trial.fleet.client_host().Freeze();
    trial.Pause(kSilence - std::chrono::seconds(1));
    for (int task = 0; task < trial.workers; ++task) {
      ASSERT_EQ(trial.fleet.worker(task).worker.Stats().contexts, 1);
    }
    trial.Pause(kSilence);
    ASSERT_EQ(trial.fleet.worker(0).worker.Stats().contexts, 0);
    ASSERT_EQ(trial.fleet.Leftovers(false), "");
    trial.fleet.client_host().Thaw();
    trial.Pause(kSilence);
    ASSERT_TRUE(FailedWith(trial.fleet.Fetch(held.back()).status(), Code::kPeerFailed));
    ASSERT_EQ(trial.fleet.Leftovers(), "");
  });
}

}  // namespace
}  // namespace plait::sim
