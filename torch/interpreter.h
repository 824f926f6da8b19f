// Waiting inside a Python process. The Python package's own extension uses this too.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <sys/syscall.h>

#include <chrono>
#include <csignal>
#include <utility>

#include "plait/future.h"

namespace plait::python {

// Before 3.14, Python ends a daemon thread that wants the GIL during shutdown by unwinding it,
// which aborts the process at the first noexcept frame. This parks the thread instead, as 3.14
// does.
inline void RetakeGil(PyThreadState* state) {
  struct ParkOnUnwind {
    ~ParkOnUnwind() {
      if (!unwinding) return;
      while (true) pause();
    }
    bool unwinding = true;
  } guard;
  PyEval_RestoreThread(state);
  guard.unwinding = false;
}

// Lets other Python threads run while it lives. Does nothing on a thread that lacks the GIL.
class WithoutGil {
 public:
  WithoutGil()
      : state_(Py_IsInitialized() != 0 && PyGILState_Check() != 0 ? PyEval_SaveThread() : nullptr) {
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() {
    if (state_ != nullptr) RetakeGil(state_);
  }

 private:
  PyThreadState* state_;
};

// Runs Python's signal handlers, on the main thread. If one raises, as that of Ctrl-C does, returns
// true and leaves the exception set.
inline bool Interrupted() {
  if (syscall(SYS_gettid) != getpid() || Py_IsInitialized() == 0) return false;
  const PyGILState_STATE gil = PyGILState_Ensure();
  const bool raised = PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
  PyGILState_Release(gil);
  return raised;
}

// For a wait in which a call's arrays are half done, and so no handler of the program's may run.
// It is Interrupted for Ctrl-C alone, and only while that has Python's own handler.
inline bool InterruptedByKeyboard() {
  if (syscall(SYS_gettid) != getpid() || Py_IsInitialized() == 0) return false;
  const PyGILState_STATE gil = PyGILState_Ensure();
  // The module "signal" is written in Python, and any of its lines would run the handlers.
  PyObject* signals = PyDict_GetItemString(PyImport_GetModuleDict(), "_signal");
  if (PyErr_Occurred() == nullptr && signals != nullptr) {
    PyObject* handler = PyObject_CallMethod(signals, "getsignal", "i", SIGINT);
    if (handler == PyDict_GetItemString(PyModule_GetDict(signals), "default_int_handler") &&
        PyOS_InterruptOccurred() != 0) {
      PyErr_SetNone(PyExc_KeyboardInterrupt);
    }
    Py_XDECREF(handler);
  }
  const bool raised = PyErr_Occurred() != nullptr;
  PyGILState_Release(gil);
  return raised;
}

// A group has one InitOptions::interrupted for its start-up and its calls. While this lives, the
// thread is in start-up, where any handler may run.
class Joining {
 public:
  Joining() : outer_(std::exchange(active, true)) {}
  Joining(const Joining&) = delete;
  Joining& operator=(const Joining&) = delete;
  ~Joining() { active = outer_; }

  static bool GroupInterrupted() { return active ? Interrupted() : InterruptedByKeyboard(); }

 private:
  static inline thread_local bool active = false;
  bool outer_;
};

enum class Waited : std::uint8_t { kReady, kTimedOut, kInterrupted };

// Call it without the GIL.
template <typename T>
Waited AwaitOnly(const Future<T>& future, Duration timeout, bool (*interrupted)() = Interrupted) {
  constexpr Duration kSlice = std::chrono::milliseconds(50);
  const auto start = std::chrono::steady_clock::now();
  for (Duration left = timeout; !future.WaitFor(std::min(left, kSlice));) {
    if (interrupted()) return Waited::kInterrupted;
    left = timeout - (std::chrono::steady_clock::now() - start);
    if (left <= Duration::zero()) return Waited::kTimedOut;
  }
  return Waited::kReady;
}

// The same for a group's call. An interruption cancels it, which tells the other ranks.
template <typename T>
Waited Await(const Future<T>& future, Duration timeout) {
  const Waited waited = AwaitOnly(future, timeout, InterruptedByKeyboard);
  if (waited == Waited::kInterrupted) {
    future.Cancel();
    future.WaitFor(Duration::max());
  }
  return waited;
}

}  // namespace plait::python
