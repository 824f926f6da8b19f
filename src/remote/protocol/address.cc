#include "remote/protocol/address.h"

#include <algorithm>
#include <cctype>

#include "base/wording.h"

#include "base/number.h"

namespace plait::eager {

Result<Address> Address::Parse(std::string_view text) {
  const std::string_view rest = text.substr(text.starts_with("grpc://") ? 7 : 0);
  const std::size_t colon = rest.rfind(':');
  std::string_view host = rest.substr(0, colon);
  const std::string_view digits = colon == std::string_view::npos ? "" : rest.substr(colon + 1);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  const int port = ParseNumber(digits, 0, 65535).value_or(-1);
  const auto allowed = [&](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '.' || letter == '-' || letter == '_' ||
           (bracketed && letter == ':');
  };
  if (port < 0 || host.empty() || !std::ranges::all_of(host, allowed)) {
    return Invalid("\"{}\" is not an address like \"localhost:2222\", with a port up to 65535",
                   text);
  }
  return Address{std::string(host), port};
}

std::string Address::ToString() const {
  const bool bracketed = host.find(':') != std::string::npos;
  return fmt::format("{}{}{}:{}", bracketed ? "[" : "", host, bracketed ? "]" : "", port);
}

}  // namespace plait::eager
