// The standard service grpc.health.v1.Health, on the worker's own completion queue.
//
// gRPC's ready-made one starts threads that poll the same sockets. They take the worker's requests
// and hand them over, which makes every round trip slower by a wake-up.
#pragma once

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server_builder.h>

#include "node/reactor.h"

namespace plait::rpc {

// Used in turns of the reactor. It also refuses the calls that no service knows.
class Health {
 public:
  Health(grpc::ServerBuilder& builder, grpc::ServerCompletionQueue& queue, Reactor& reactor);

  // Once the server has started.
  void Await();
  // Nothing is answered any more. The server's shutdown then ends the calls that watch.
  void Stop() { stopped_ = true; }

 private:
  class Rpc;

  grpc::AsyncGenericService service_;
  grpc::ServerCompletionQueue& queue_;
  Reactor& reactor_;
  bool stopped_ = false;
};

}  // namespace plait::rpc
