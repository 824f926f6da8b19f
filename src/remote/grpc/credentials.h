// gRPC's TLS, with the same certificates and the same checks as the links have.
#pragma once

#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>

#include "transport/tls/tls.h"

namespace plait::rpc {

// Without `tls` they are insecure.
std::shared_ptr<grpc::ChannelCredentials> ClientCredentials(const std::shared_ptr<const Tls>& tls);
std::shared_ptr<grpc::ServerCredentials> WorkerCredentials(const std::shared_ptr<const Tls>& tls);

}  // namespace plait::rpc
