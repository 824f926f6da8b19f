// Between the messages of src/remote/protocol and those of the wire.
#pragma once

#include <plait/worker.pb.h>

#include "remote/protocol/messages.h"

namespace plait::rpc {

void Encode(const eager::Request& request, v1::Request& wire);
// An item that makes no sense becomes a Malformed one.
eager::Request Decode(const v1::Request& wire);

// Tensors past the first 512 MiB are left out, and their entries become errors.
void Encode(const eager::Reply& reply, v1::Reply& wire);
Result<eager::Reply> Decode(const v1::Reply& wire);

void Encode(const WorkerStats& stats, v1::Stats& wire);
WorkerStats Decode(const v1::Stats& wire);

// What the two directions share.
void Encode(const rendezvous::Endpoint& endpoint, v1::Endpoint& wire);
rendezvous::Endpoint Decode(const v1::Endpoint& wire);
Result<DType> Decode(v1::DType dtype);
Result<Value> DecodeValue(v1::DType wire_type, const Dims& shape, const std::string& data);

template <typename Repeated>
Dims DimsOf(const Repeated& sizes) {
  return std::span<const std::int64_t>(sizes.data(), sizes.size());
}

// A message that lives in an arena, and mostly on the stack.
template <typename Message>
class Scratch {
 public:
  Scratch() : arena_(block_, sizeof block_) {}
  Message& operator*() { return *message_; }

 private:
  alignas(8) char block_[4096];
  google::protobuf::Arena arena_;
  Message* message_ = google::protobuf::Arena::CreateMessage<Message>(&arena_);
};

}  // namespace plait::rpc
