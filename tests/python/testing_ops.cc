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
  ops.push_back({.signature = {.name = "misbehave", .attributes = {"how"}}, .compute = Misbehave});
}
