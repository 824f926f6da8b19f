// Random eager programs and random functions on a simulated cluster, against a serial run.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>

#include "base/log.h"
#include "sim/fleet.h"
#include "sim/random_function.h"
#include "status_matchers.h"

namespace plait::sim {

// A seeded cluster, and a fault that strikes one of its workers at some point.
class Trial {
 public:
  // With `nodes`, see Fleet, the victim is the first.
  explicit Trial(World& in, std::span<Host* const> nodes = {})
      : world(in),
        workers(nodes.empty() ? 2 + Draw(3) : static_cast<int>(nodes.size()) - 1),
        fleet(world, workers, 1 + Draw(2), nodes),
        victim(nodes.empty() ? Draw(workers) : 0) {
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

  eager::RefPtr Upload(std::uint64_t number, const eager::IssueOptions& how) {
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
    eager::RefPtr ref = Upload(7, Anywhere());
    for (const std::string& device : devices)
      ref = client().Copy(ref, {*DeviceName::Parse(device)});
    ASSERT_TRUE(Holds(fleet.Fetch(std::exchange(ref, nullptr)), 7));
    ASSERT_EQ(fleet.Leftovers(), "");
  }

  World& world;
  const int workers;
  Fleet fleet;
  const int victim;
  std::int64_t length;
  std::vector<std::string> devices;
  Fleet::Fault fault = Fleet::Fault::kNone;
};

void RunEagerProgram(Trial& trial);
// Calls the function twice at once, and compares results, deadness and variables.
void RunFunction(Trial& trial, const RandomFunction& random,
                 const std::vector<std::string>& devices, bool fuse);

}  // namespace plait::sim
