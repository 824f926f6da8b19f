// A Status as an exception. In Python it becomes the matching class of the plait package.
#pragma once

#include <stdexcept>
#include <string>

#include "plait/status.h"

namespace plait::c10d_adapter {

class StatusError : public std::runtime_error {
 public:
  explicit StatusError(Status status)
      : std::runtime_error(std::string(status.message())), status_(std::move(status)) {}
  const Status& status() const { return status_; }

 private:
  Status status_;
};

}  // namespace plait::c10d_adapter
