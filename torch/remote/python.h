// What an op needs of the interpreter. It may or may not hold the GIL.
#pragma once

#include "../interpreter.h"
#include "plait/operand.h"
#include "plait/status.h"

namespace plait::remote {

// Throws the matching exception of the plait package, or that of a signal handler if one is set.
[[noreturn]] void Raise(const Status& status);

// A call of the cluster may have waited for room, and have been interrupted. This raises that.
void RaiseIfInterrupted();

// The innermost line of Python that is neither PyTorch's nor Plait's.
Site UserSite();
// For an op like "aten::addmm" that is being issued: "addmm in encoder.fc".
std::string Label(std::string_view op);
// A name that lasts as long as the process. Needs the GIL.
const char* Intern(std::string_view file);

// Returns once the future is ready, whether or not it has failed.
template <typename T>
void Await(const Future<T>& future) {
  python::Waited waited{};
  {
    const python::WithoutGil released;
    waited = python::AwaitOnly(future, Duration::max());
  }
  if (waited != python::Waited::kReady) Raise({Code::kCancelled, "interrupted"});
}

template <typename T>
auto Wait(const Future<T>& future) {
  Await(future);
  auto outcome = future.Wait();
  if constexpr (std::is_void_v<T>) {
    if (!outcome.ok()) Raise(outcome);
  } else {
    if (!outcome.ok()) Raise(outcome.status());
    return *std::move(outcome);
  }
}

}  // namespace plait::remote
