#pragma once

#include <pthread.h>

namespace plait {

// The one T of this process, which is never destroyed. A forked child starts afresh, since a mutex
// in it may have been held.
template <typename T>
T& PerProcess() {
  static T* instance = nullptr;
  [[maybe_unused]] static const int registered = [] {
    instance = new T;
    return pthread_atfork(nullptr, nullptr, [] { instance = new T; });
  }();
  return *instance;
}

}  // namespace plait
