#include "plait/status.h"

#include <fmt/core.h>

#include <algorithm>

namespace plait {

std::string_view Name(Code code) {
  switch (code) {
    case Code::kOk:
      return "ok";
    case Code::kInvalidArgument:
      return "invalid argument";
    case Code::kMismatch:
      return "mismatch";
    case Code::kPeerFailed:
      return "peer failed";
    case Code::kDeadlineExceeded:
      return "deadline exceeded";
    case Code::kCancelled:
      return "cancelled";
    case Code::kResourceExhausted:
      return "resource exhausted";
    case Code::kUnavailable:
      return "unavailable";
    case Code::kFailedPrecondition:
      return "failed precondition";
    case Code::kInternal:
      return "internal error";
  }
  return "unknown error";
}

Status::Status(Code code, std::string message, std::vector<int> ranks, bool derived) {
  if (code == Code::kOk) return;
  error_ = std::make_shared<Error>(Error{code, std::move(message), std::move(ranks), derived});
}

Status Status::WithContext(std::string_view context) const {
  if (ok()) return {};
  Status wider;
  wider.error_ = std::make_shared<Error>(Error{code(), fmt::format("{}: {}", context, message()),
                                               error_->ranks, derived(), error_->task});
  return wider;
}

Status Status::WithTask(std::string_view task) const {
  if (ok()) return {};
  Status blamed;
  blamed.error_ = std::make_shared<Error>(
      Error{code(), error_->message, error_->ranks, derived(), std::string(task)});
  return blamed;
}

std::string Status::ToString() const {
  return ok() ? "ok" : fmt::format("{}: {}", Name(code()), message());
}

Status Combine(std::span<const Status> statuses) {
  constexpr std::size_t kListedBytes = 4096;
  std::vector<Status> roots;
  Status first_derived;
  for (const Status& status : statuses) {
    if (status.derived()) {
      if (first_derived.ok()) first_derived = status;
    } else if (!status.ok() && std::ranges::none_of(roots, [&](const Status& root) {
                 return root.message() == status.message();
               })) {
      roots.push_back(status);
    }
  }
  if (roots.empty()) return first_derived;
  if (roots.size() == 1) return roots.front();

  std::string message = fmt::format("{} errors:", roots.size());
  std::vector<int> ranks;
  std::size_t unlisted = 0;
  for (const Status& root : roots) {
    ranks.insert(ranks.end(), root.ranks().begin(), root.ranks().end());
    if (message.size() < kListedBytes) {
      message += fmt::format("\n  {}", root.message().substr(0, kListedBytes));
    } else {
      ++unlisted;
    }
  }
  if (unlisted > 0) message += fmt::format("\n  and {} more", unlisted);
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return {roots.front().code(), std::move(message), std::move(ranks)};
}

}  // namespace plait
