#include "sim/trial.h"

namespace plait::sim {
namespace {

using eager::RefPtr;

// What the client holds, and what a serial run says of it.
struct Known {
  RefPtr ref;
  Number number;      // Nothing if it comes of a division by zero.
  bool at_risk;       // It, or something before it, was cancelled or had a short deadline.
  bool number_known;  // A variable's is not, once an update of it was at risk.
  std::vector<eager::OpPtr> sources;
};

}  // namespace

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

}  // namespace plait::sim
