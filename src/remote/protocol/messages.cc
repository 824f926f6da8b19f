#include "remote/protocol/messages.h"

#include "kernels/aten.h"

namespace plait::eager {

std::string_view NameOf(const Item& item) {
  constexpr std::array<std::string_view, std::variant_size_v<decltype(item.body)>> kKinds = {
      "release",  "cancel", "op",   "upload", "fetch", "send",     "receive",
      "register", "call",   "wait", "report", "view",  "malformed"};
  const auto* run = std::get_if<RunOp>(&item.body);
  return run != nullptr ? kernels::LabelOf(run->op, run->attributes) : kKinds.at(item.body.index());
}

Status Violation(std::string_view what) {
  return {Code::kInternal, "it broke the protocol: " + std::string(what)};
}

Status GivenUp() { return {Code::kCancelled, "the client gave it up", {}, true}; }

}  // namespace plait::eager
