// Ops with which the tests decide when a kernel ends, and make one misbehave.

#include <plait/kernel.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <thread>

namespace {

using plait::KernelContext;
using plait::Status;

// Makes PATH.begun, and gives its input once PATH exists.
Status AwaitFile(KernelContext& context, bool cancellable) {
  const std::string path = *context.attributes().Get<std::string>("path");
  std::ofstream(path + ".begun").close();
  while (!std::filesystem::exists(path)) {
    if (cancellable && context.cancellation().cancelled()) {
      return {plait::Code::kCancelled, "it was cancelled"};
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return context.Forward(0, 0);
}

plait::Future<> Gate(KernelContext& context) {
  plait::Promise<> promise;
  const plait::Future<> future = promise.future();
  std::thread([&context, promise = std::move(promise)]() mutable {
    promise.Set(AwaitFile(context, true));
  }).detach();
  return future;
}

// Its input, and how often it had run before.
Status Count(KernelContext& context) {
  static std::atomic<std::int64_t> runs{0};
  (*context.Allocate(1, plait::DType::kInt64, {}))->elements<std::int64_t>()[0] = runs++;
  return context.Forward(0, 0);
}

std::atomic<std::int64_t> live_tallies{0};

struct Tally {
  Tally() { ++live_tallies; }
  ~Tally() { --live_tallies; }
  std::int64_t uses = 0;
};

Status Give(KernelContext& context, std::int64_t number) {
  (*context.Allocate(0, plait::DType::kInt64, {}))->elements<std::int64_t>()[0] = number;
  return {};
}

// How often it has run on this device in this step.
Status UseTally(KernelContext& context) {
  const auto tally = context.StepResource<Tally>("tally", [] { return std::make_shared<Tally>(); });
  if (!tally.ok()) return tally.status();
  if (*context.attributes().Get<bool>("mistyped", false)) {
    return context.StepResource<int>("tally", [] { return std::make_shared<int>(); }).status();
  }
  return Give(context, ++(*tally)->uses);
}

Status Misbehave(KernelContext& context) {
  const std::string how = *context.attributes().Get<std::string>("how");
  if (how == "throw") throw std::runtime_error("out of luck");
  return how == "wrong type" ? context.Allocate(0, plait::DType::kInt8, {}).status() : Status();
}

}  // namespace

PLAIT_PLUGIN(ops) {
  using plait::OutputType;
  ops.push_back({.signature = {.name = "gate", .attributes = {"path"}}, .start = Gate});
  ops.push_back({.signature = {.name = "hold", .attributes = {"path"}},
                 .compute = [](KernelContext& context) { return AwaitFile(context, false); }});
  ops.push_back({.signature = {.name = "count",
                               .outputs = {OutputType::LikeInput(0),
                                           OutputType::Always(plait::DType::kInt64)},
                               .stateful = true},
                 .compute = Count});
  const std::vector number = {OutputType::Always(plait::DType::kInt64)};
  ops.push_back({.signature = {.name = "tally", .outputs = number, .attributes = {"mistyped"}},
                 .compute = UseTally});
  ops.push_back({.signature = {.name = "live_tallies", .outputs = number},
                 .compute = [](KernelContext& context) { return Give(context, live_tallies); }});
  ops.push_back({.signature = {.name = "misbehave", .attributes = {"how"}}, .compute = Misbehave});
}
