// What both ends need of gRPC: its completions, its statuses, and the token.
#pragma once

#include <grpcpp/completion_queue.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/support/byte_buffer.h>

#include "remote/grpc/codec.h"

namespace plait::rpc {

inline constexpr const char* kTokenKey = "authorization";

// gRPC is never shut down: that would race with its own threads when the process exits.
// It fails in the forked child of a process that has used it, where it would hang.
Status StartGrpc();

// What gRPC can carry as metadata.
Status CheckToken(std::string_view token);

grpc::Status ToGrpc(const Status& status);
// For a call that has ended.
Status FromGrpc(const grpc::Status& status);

// A tag on a completion queue. It keeps its owner alive while it is there.
class Tag {
 public:
  explicit Tag(std::function<void(bool)> handler) : handler_(std::move(handler)) {}

  void* For(std::shared_ptr<void> owner) {
    owner_ = std::move(owner);
    return this;
  }
  // For one that will never come.
  void Abandon() { owner_.reset(); }

  static void Dispatch(void* tag, bool ok) {
    Tag& self = *static_cast<Tag*>(tag);
    const std::shared_ptr<void> owner = std::move(self.owner_);
    self.handler_(ok);
  }

 private:
  const std::function<void(bool)> handler_;
  std::shared_ptr<void> owner_;
};

// Handles one completion if there is one, without waiting.
grpc::CompletionQueue::NextStatus DispatchIfAny(grpc::CompletionQueue& queue);

template <typename Wire, typename Plain>
Result<grpc::ByteBuffer> Serialize(const Plain& plain) {
  Scratch<Wire> wire;
  Encode(plain, *wire);
  const std::size_t size = (*wire).ByteSizeLong();
  if (size > eager::kLongestMessage) {
    return Status(Code::kResourceExhausted,
                  fmt::format("a message has {} bytes, above the limit of 1 GiB", size));
  }
  grpc::Slice slice(size);
  (*wire).SerializeWithCachedSizesToArray(const_cast<std::uint8_t*>(slice.begin()));
  return grpc::ByteBuffer(&slice, 1);
}

template <typename Wire, typename Plain>
Result<Plain> Parse(grpc::ByteBuffer& bytes) {
  Scratch<Wire> wire;
  if (!grpc::SerializationTraits<Wire>::Deserialize(&bytes, &*wire).ok()) {
    return Invalid("a message is not a {}", (*wire).GetTypeName());
  }
  return Decode(*wire);
}

}  // namespace plait::rpc
