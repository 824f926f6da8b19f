// Where a worker listens: "host:port", with an IPv6 address in brackets.
#pragma once

#include <string>
#include <string_view>

#include "plait/status.h"

namespace plait::eager {

struct Address {
  // Takes "grpc://" before it too.
  static Result<Address> Parse(std::string_view text);
  std::string ToString() const;

  std::string host;
  int port = 0;
};

}  // namespace plait::eager
