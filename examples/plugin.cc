// Two ops for `plait worker --plugin`, one synchronous and one asynchronous. With P as the folder
// of the Python package, or the prefix that CMake installed to:
//
//   c++ -std=c++20 -O2 -shared -fPIC -I$P/include plugin.cc -L$P/lib -lplait_core -o plugin.so
//
//   with plait.local_cluster(worker=1, plugins=["plugin.so"]):
//       y = plait.ops.run("clip", x, limit=1.0)

#include <plait/kernel.h>

#include <algorithm>
#include <thread>

namespace {

using plait::Status;

Status Clip(plait::KernelContext& context) {
  const plait::Tensor& x = context.input(0);
  if (x.dtype() != plait::DType::kFloat32)
    return {plait::Code::kInvalidArgument, "it takes float32"};
  const plait::Result<double> limit = context.attributes().Get<double>("limit");
  if (!limit.ok()) return limit.status();
  const plait::Result<const plait::Tensor*> y = context.Allocate(0, x.dtype(), x.shape());
  if (!y.ok()) return y.status();
  const auto most = static_cast<float>(std::abs(*limit));
  std::ranges::transform(x.elements<float>(), (*y)->elements<float>().begin(),
                         [most](float element) { return std::clamp(element, -most, most); });
  return {};
}

// Gives its input after some seconds, as one that asks a remote service would. Meanwhile the device
// runs other ops.
plait::Future<> Delay(plait::KernelContext& context) {
  const plait::Result<double> seconds = context.attributes().Get<double>("seconds");
  if (!seconds.ok()) return plait::Future<>::Ready(seconds.status());
  plait::Promise<> promise;
  const plait::Future<> future = promise.future();
  std::thread([&context, promise = std::move(promise),
               time = std::clamp(*seconds, 0.0, 1e9)]() mutable {
    const auto alarm = std::make_shared<plait::Promise<>>();
    const plait::Future<> cancelled = alarm->future();
    const bool wanted = context.cancellation().Register([alarm] { alarm->Set({}); }).has_value();
    if (!wanted || cancelled.WaitFor(plait::Duration(static_cast<std::int64_t>(time * 1e9)))) {
      return promise.Set({plait::Code::kCancelled, "it was cancelled"});
    }
    promise.Set(context.Forward(0, 0));
  }).detach();
  return future;
}

}  // namespace

PLAIT_PLUGIN(ops) {
  ops.push_back({.signature = {.name = "clip", .attributes = {"limit"}}, .compute = Clip});
  ops.push_back({.signature = {.name = "delay", .attributes = {"seconds"}}, .start = Delay});
}
