// Any request to a worker that holds a tensor and a variable. It must end with nothing left.

#include <cstdlib>

#include "base/log.h"
#include "fuzz/intruder.h"
#include "remote/grpc/codec.h"
#include "sim/fleet.h"

namespace plait::sim {
namespace {

// What it is given must fit the wire.
struct EncodingWriter final : eager::ReplyWriter {
  void Write(eager::Reply reply) override {
    v1::Reply wire;
    rpc::Encode(reply, wire);
  }
  void End(const Status& /*status*/) override {}
};

void Run(const v1::Request& wire) {
  SetLogLevel(LogLevel::kOff);
  World world(1);
  SimWorker host(world, "/job:w/task:0", "host", 2, 1 << 20);
  EncodingWriter replies;
  const std::vector<float> elements = {1, 2, 3, 4};
  const eager::Input tensor = {.constant = *Value::Copy(nullptr, Tensor::Of(elements))};
  const auto context = host.worker.Accept(replies);
  context->Take({eager::Opening{.context = 1},
                 {{1, 0, 1, false, eager::RunOp{"identity", {tensor}}},
                  {2, 0, 1, false, eager::RunOp{"variable", {tensor}}}}});
  context->Take(rpc::Decode(wire));
  // A loop may be endless, and a small op takes no simulated time.
  world.RunUntil([left = 100]() mutable { return --left == 0; }, kSilence);
  context->End({}, true);
  world.RunUntil([] { return false; }, 2 * kSilence);
  if (host.worker.Stats().live_bytes != 0) std::abort();
  host.host.Kill();
}

}  // namespace
}  // namespace plait::sim

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string_view bytes = plait::sim::TextOf(data, size);
  plait::v1::Request wire;
  // That op would start Python.
  if (bytes.find("aten") != std::string_view::npos || !wire.ParseFromString(std::string(bytes)))
    return -1;
  plait::sim::Run(wire);
  return 0;
}
