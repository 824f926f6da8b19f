// Errors as values. Nothing in the C++ API throws, except for std::bad_alloc.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace plait {

// The numbers cross the wire, so new codes go at the end.
enum class Code : std::uint8_t {
  kOk = 0,
  kInvalidArgument,     // A bad argument or setting.
  kMismatch,            // Ranks disagree about a call or about the job.
  kPeerFailed,          // Another rank died, left, went silent or made a bad call.
  kDeadlineExceeded,    // A call or start-up ran past its deadline.
  kCancelled,           // Somebody cancelled, aborted or interrupted.
  kResourceExhausted,   // Out of memory, descriptors or ports.
  kUnavailable,         // A connection or the store failed.
  kFailedPrecondition,  // The object is closed, or was inherited through fork.
  kInternal,            // A broken invariant or a protocol violation.
};

// The code in words, as ToString gives it.
std::string_view Name(Code code);

// Success, or an error with its cause. Immutable, cheap to copy and safe to share between threads.
class [[nodiscard]] Status {
 public:
  Status() = default;
  // `ranks` are those at fault. A code of kOk gives plain success.
  Status(Code code, std::string message, std::vector<int> ranks = {}, bool derived = false);

  bool ok() const { return error_ == nullptr; }
  Code code() const { return ok() ? Code::kOk : error_->code; }
  std::string_view message() const { return ok() ? std::string_view() : error_->message; }
  std::span<const int> ranks() const { return ok() ? std::span<const int>() : error_->ranks; }
  // The worker at fault, like "/job:ps/task:0", if one is.
  std::string_view task() const { return ok() ? std::string_view() : error_->task; }
  // Whether this only reports an abort or cancellation whose cause lies elsewhere.
  bool derived() const { return !ok() && error_->derived; }

  // The same error with "`context`: " before its message.
  Status WithContext(std::string_view context) const;
  // The same error, attributed to a worker.
  Status WithTask(std::string_view task) const;
  std::string ToString() const;

 private:
  struct Error {
    Code code;
    std::string message;
    std::vector<int> ranks;
    bool derived;
    std::string task;
  };
  std::shared_ptr<const Error> error_;
};

// One status for many. A single root error is returned as it is and several are listed; derived
// errors count only where there is no root, wherever they stand in `statuses`.
Status Combine(std::span<const Status> statuses);

// A value, or the error that prevented it.
template <typename T>
class [[nodiscard]] Result {
 public:
  Result(T value) : value_(std::move(value)) {}
  Result(Status error)
      : status_(error.ok() ? Status(Code::kInternal, "a result has neither value nor error")
                           : std::move(error)) {}

  bool ok() const { return status_.ok(); }
  const Status& status() const { return status_; }

  // These need ok().
  T& operator*() & { return *value_; }
  const T& operator*() const& { return *value_; }
  T&& operator*() && { return *std::move(value_); }
  T* operator->() { return &*value_; }
  const T* operator->() const { return &*value_; }

 private:
  Status status_;
  std::optional<T> value_;
};

}  // namespace plait

// Returns from the enclosing function if `expression` gives an error.
#define PLAIT_RETURN_IF_ERROR(expression)                                                     \
  do {                                                                                        \
    if (::plait::Status plait_status = (expression); !plait_status.ok()) return plait_status; \
  } while (false)
