#include "remote/grpc/plumbing.h"

#include <absl/synchronization/mutex.h>
#include <grpc/grpc.h>
#include <unistd.h>

#include <algorithm>
#include <latch>

#include "base/event_loop.h"
#include "base/try.h"

namespace plait::rpc {
namespace {

// gRPC aborts if it lacks a descriptor, and hangs if it cannot start a thread. It has a pool of one
// for each core, and a few more. Those that Plait has yet to start count too.
Status CheckRoomForGrpc() {
  constexpr int kDescriptors = 12;
  const long thread_count = std::clamp(sysconf(_SC_NPROCESSORS_CONF), 2L, 32L) + 10;
  std::vector<Doorbell> descriptors;
  while (descriptors.size() < kDescriptors) {
    PLAIT_TRY(Doorbell doorbell, Doorbell::Create());
    descriptors.push_back(std::move(doorbell));
  }
  std::latch counted(1);
  std::vector<std::thread> threads;
  Status status;
  while (status.ok() && std::ssize(threads) < thread_count) {
    Result<std::thread> thread = StartThread("plait-grpc", [&] { counted.wait(); });
    if (status = thread.status(); status.ok()) threads.push_back(*std::move(thread));
  }
  counted.count_down();
  for (std::thread& thread : threads) thread.join();
  return status;
}

}  // namespace

Status StartGrpc() {
  PLAIT_RETURN_IF_ERROR(CheckRoomForGrpc().WithContext("there is no room for gRPC"));
  static const pid_t started_in = [] {
    // Debian's Abseil looks for cycles among all mutexes at every lock, which a small op feels.
    absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
    grpc_init();
    return getpid();
  }();
  if (started_in == getpid()) return {};
  return {Code::kFailedPrecondition,
          "this process was forked after its parent had used gRPC, which does not survive that. "
          "Start it with exec, or with multiprocessing's \"spawn\""};
}

Status CheckToken(std::string_view token) {
  if (token.size() <= 1024 &&
      std::ranges::all_of(token, [](char c) { return c > ' ' && c <= '~'; })) {
    return {};
  }
  return Invalid(
      "a worker's token must be at most 1,024 printable ASCII characters, without spaces");
}

grpc::Status ToGrpc(const Status& status) {
  const std::string message(status.message());
  switch (status.code()) {
    case Code::kOk:
      return grpc::Status::OK;
    case Code::kUnavailable:
      return {grpc::UNAVAILABLE, message};
    case Code::kFailedPrecondition:
      return {grpc::FAILED_PRECONDITION, message};
    case Code::kResourceExhausted:
      return {grpc::RESOURCE_EXHAUSTED, message};
    default:
      return {grpc::INVALID_ARGUMENT, message};
  }
}

Status FromGrpc(const grpc::Status& status) {
  const std::string& message = status.error_message();
  const auto says = [&](const char* words) { return message.find(words) != std::string::npos; };
  switch (status.error_code()) {
    case grpc::OK:
      return {};
    case grpc::FAILED_PRECONDITION:
      return {Code::kFailedPrecondition, message};
    case grpc::UNIMPLEMENTED:
      return {Code::kMismatch, "the server there is not a Plait worker"};
    case grpc::UNAUTHENTICATED:
    case grpc::INVALID_ARGUMENT:
      return {Code::kMismatch, message};
    default:
      if (const std::size_t at = message.find("the certificate \""); at != std::string::npos) {
        return {Code::kMismatch, message.substr(at)};
      }
      if (says("Ssl handshake failed")) {
        return {Code::kMismatch, "the TLS handshake failed: is PLAIT_TLS_CA set there too?"};
      }
      // Connecting has not got as far as HTTP/2.
      if (says("failed to connect") &&
          (says("Socket closed") || says("Connection reset") || says("Broken pipe"))) {
        return {Code::kUnavailable,
                "it hung up at once, as when it is exiting, wants TLS, or refuses this one's "
                "certificate"};
      }
      if (says("Connection refused")) return {Code::kUnavailable, "nothing listens there"};
      if (says("Socket closed") || says("Connection reset") || says("Broken pipe")) {
        return {Code::kUnavailable, "its connection closed, as when it exits or is killed"};
      }
      return {Code::kUnavailable, message};
  }
}

grpc::CompletionQueue::NextStatus DispatchIfAny(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool ok = false;
  const auto next = queue.AsyncNext(&tag, &ok, gpr_inf_past(GPR_CLOCK_MONOTONIC));
  if (next == grpc::CompletionQueue::GOT_EVENT) Tag::Dispatch(tag, ok);
  return next;
}

}  // namespace plait::rpc
