// A worker's gRPC service. One thread takes the completions, and runs the worker's logic itself.

#include <fcntl.h>
#include <grpcpp/grpcpp.h>
#include <openssl/crypto.h>
#include <plait/worker.grpc.pb.h>

#include "base/event_loop.h"
#include "node/host.h"
#include "node/shared_port.h"
#include "plait/rpc.h"
#include "remote/grpc/credentials.h"
#include "remote/grpc/health.h"
#include "remote/grpc/plumbing.h"
#include "remote/protocol/address.h"
#include "remote/worker/worker_host.h"
#include "transport/socket_address.h"

namespace plait {
namespace rpc {

using Service = v1::Worker::WithRawMethod_Session<v1::Worker::WithAsyncMethod_KeepAlive<
    v1::Worker::WithAsyncMethod_GetStats<v1::Worker::Service>>>;

// What all calls share. They use it in turns of the worker_host's reactor.
struct ServerState {
  grpc::Status Admit(const grpc::ServerContext& call) const {
    if (token.empty()) return grpc::Status::OK;
    const std::string expected = "Bearer " + token;
    const auto given = call.client_metadata().find(kTokenKey);
    if (given != call.client_metadata().end() && given->second.size() == expected.size() &&
        CRYPTO_memcmp(given->second.data(), expected.data(), expected.size()) == 0) {
      return grpc::Status::OK;
    }
    return {grpc::UNAUTHENTICATED,
            "the token is wrong or missing: PLAIT_TOKEN must be the worker's"};
  }

  std::string token;
  std::unique_ptr<eager::WorkerHost> worker_host;
  Service service;
  std::unique_ptr<grpc::ServerCompletionQueue> queue;
  bool closed = false;  // Nothing more may be put on the queue.
};

namespace {

class Session final : public eager::ReplyWriter, public std::enable_shared_from_this<Session> {
 public:
  explicit Session(ServerState& shared) : shared_(shared) {}

  static void Await(ServerState& shared) {
    const auto next = std::make_shared<Session>(shared);
    next->call_.AsyncNotifyWhenDone(next->done_.For(next));
    shared.service.RequestSession(&next->call_, &next->stream_, shared.queue.get(),
                                  shared.queue.get(), next->begun_.For(next));
  }

  void Write(eager::Reply reply) override {
    unsent_.push_back(std::move(reply));
    Pump();
  }

  void End(const Status& status) override {
    if (!ending_) ending_ = ToGrpc(status);
    Pump();
  }

 private:
  // A client that does not read is not read from, and so cannot make replies pile up.
  static constexpr std::size_t kMostUnsent = 16;

  void OnBegun(bool ok) {
    if (!ok) return done_.Abandon();
    const Reactor::Turn turn(shared_.worker_host->reactor());
    if (shared_.closed || over_) return;
    Await(shared_);
    if (grpc::Status refusal = shared_.Admit(call_); !refusal.ok()) ending_ = std::move(refusal);
    context_ = shared_.worker_host->worker().Accept(*this);
    Pump();
  }

  void OnRead(bool ok) {
    Result<eager::Request> request = eager::Request();
    if (ok) request = Parse<v1::Request, eager::Request>(incoming_);
    const Reactor::Turn turn(shared_.worker_host->reactor());
    if (!ok) return context_->TakeNoMore();
    request.ok() ? context_->Take(*std::move(request)) : context_->End(request.status());
    reading_ = false;
    Pump();
  }

  void OnWritten(bool ok) {
    const Reactor::Turn turn(shared_.worker_host->reactor());
    writing_ = !ok;
    Pump();
  }

  void OnDone(bool /*always*/) {
    const Reactor::Turn turn(shared_.worker_host->reactor());
    over_ = true;
    unsent_.clear();
    if (context_) context_->End({}, true);
  }

  void Pump() {
    if (over_ || shared_.closed) return;
    if (!writing_ && !unsent_.empty()) {
      const Result<grpc::ByteBuffer> bytes = Serialize<v1::Reply>(unsent_.front());
      unsent_.pop_front();
      if (!bytes.ok()) return call_.TryCancel();
      writing_ = true;
      stream_.Write(*bytes, written_.For(shared_from_this()));
    } else if (!writing_ && ending_) {
      writing_ = true;
      stream_.Finish(*ending_, finished_.For(shared_from_this()));
    }
    if (!reading_ && !ending_ && unsent_.size() < kMostUnsent) {
      reading_ = true;
      stream_.Read(&incoming_, read_.For(shared_from_this()));
    }
  }

  ServerState& shared_;
  grpc::ServerContext call_;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream_{&call_};
  grpc::ByteBuffer incoming_;
  Tag begun_{[this](bool ok) { OnBegun(ok); }};
  Tag read_{[this](bool ok) { OnRead(ok); }};
  Tag written_{[this](bool ok) { OnWritten(ok); }};
  Tag finished_{[](bool /*either*/) {}};
  Tag done_{[this](bool ok) { OnDone(ok); }};

  std::shared_ptr<eager::Context> context_;
  std::deque<eager::Reply> unsent_;
  std::optional<grpc::Status> ending_;
  bool reading_ = false;
  bool writing_ = false;
  bool over_ = false;
};

Status Answer(eager::Worker& worker, const v1::KeepAliveRequest& request,
              v1::KeepAliveReply& reply) {
  PLAIT_TRY(const std::uint64_t view, worker.KeepAlive(request.context()));
  reply.set_view(view);
  return {};
}

Status Answer(eager::Worker& worker, const v1::Empty& /*request*/, v1::Stats& reply) {
  Encode(worker.Stats(), reply);
  return {};
}

template <typename Request, typename Reply, auto kAwait>
class Unary : public std::enable_shared_from_this<Unary<Request, Reply, kAwait>> {
 public:
  explicit Unary(ServerState& shared) : shared_(shared) {}

  static void Await(ServerState& shared) {
    const auto next = std::make_shared<Unary>(shared);
    (shared.service.*kAwait)(&next->call_, &next->request_, &next->writer_, shared.queue.get(),
                             shared.queue.get(), next->begun_.For(next));
  }

 private:
  void OnBegun(bool ok) {
    const Reactor::Turn turn(shared_.worker_host->reactor());
    if (!ok || shared_.closed) return;
    Await(shared_);
    Reply reply;
    grpc::Status status = shared_.Admit(call_);
    if (status.ok()) status = ToGrpc(Answer(shared_.worker_host->worker(), request_, reply));
    writer_.Finish(reply, status, finished_.For(this->shared_from_this()));
  }

  ServerState& shared_;
  grpc::ServerContext call_;
  Request request_;
  grpc::ServerAsyncResponseWriter<Reply> writer_{&call_};
  Tag begun_{[this](bool ok) { OnBegun(ok); }};
  Tag finished_{[](bool /*either*/) {}};
};

void Serve(grpc::CompletionQueue& queue) {
  void* tag = nullptr;
  bool ok = false;
  while (queue.Next(&tag, &ok)) {
    Tag::Dispatch(tag, ok);
    for (TimePoint news = SystemClock().Now(); SystemClock().Now() - news < kLinger;) {
      if (DispatchIfAny(queue) == grpc::CompletionQueue::GOT_EVENT) {
        news = SystemClock().Now();
      } else {
        sched_yield();
      }
    }
  }
}

void HandOver(grpc::experimental::ExternalConnectionAcceptor& acceptor, const Socket& socket) {
  grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
  connection.fd = fcntl(socket.fd(), F_DUPFD_CLOEXEC, 0);
  if (connection.fd >= 0) return acceptor.HandleNewConnection(&connection);
  Log(LogLevel::kWarning, "{}", SystemError("cannot accept a client").message());
}

}  // namespace
}  // namespace rpc

struct Server::Impl {
  ~Impl() {
    port.reset();
    if (!server) return;
    {
      const Reactor::Turn turn(shared.worker_host->reactor());
      shared.worker_host->worker().Stop();
      health->Stop();
    }
    server->Shutdown(std::chrono::system_clock::now() + std::chrono::milliseconds(200));
    {
      const Reactor::Turn turn(shared.worker_host->reactor());
      shared.closed = true;
    }
    shared.queue->Shutdown();
    thread.joinable() ? thread.join() : rpc::Serve(*shared.queue);
  }

  std::string address;
  std::string outward_host;
  rpc::ServerState shared;
  std::optional<rpc::Health> health;
  std::unique_ptr<grpc::Server> server;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor;
  Resident<SharedPort> port;
  std::thread thread;
};

Result<Server> Server::Start(const ServerOptions& options) {
  PLAIT_TRY(Settings settings, Settings::FromEnvironment());
  SetLogLevel(settings.log_level);
  if (options.token) settings.token = *options.token;
  PLAIT_RETURN_IF_ERROR(rpc::CheckToken(settings.token));
  PLAIT_TRY(eager::Address address, eager::Address::Parse(options.listen));
  PLAIT_TRY(const SocketAddress resolved,
            SocketAddress::Parse(TcpAddress(address.host, address.port)));
  if (!resolved.loopback() && settings.token.empty() && !settings.tls) {
    return Invalid(
        "{} is not on loopback, and anybody who reaches a worker can use it. Set PLAIT_TOKEN to a "
        "secret, here and for its clients, or use TLS",
        options.listen);
  }
  std::string outward = address.host = resolved.host();
  if (outward == "0.0.0.0" || outward == "::") {
    const Result<std::string> found = OutwardHost(settings.interfaces, "");
    outward = found.ok() ? *found : "127.0.0.1";
    if (!options.outward_host.empty() && options.outward_host != address.host)
      outward = options.outward_host;
  }

  auto impl = std::make_unique<Impl>();
  rpc::ServerState& shared = impl->shared;
  shared.token = settings.token;
  PLAIT_TRY(shared.worker_host,
            eager::WorkerHost::Start(options.job, options.task, options.worker, settings, ""));
  PLAIT_RETURN_IF_ERROR(rpc::StartGrpc());
  Reactor& reactor = shared.worker_host->reactor();
  grpc::ServerBuilder builder;
  builder.SetMaxReceiveMessageSize(eager::kLongestMessage);
  impl->acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      rpc::WorkerCredentials(settings.tls));
  builder.RegisterService(&shared.service);
  shared.queue = builder.AddCompletionQueue();
  impl->health.emplace(builder, *shared.queue, reactor);
  impl->server = builder.BuildAndStart();
  if (!impl->server) return Status(Code::kUnavailable, "gRPC cannot start its server");
  {
    const Reactor::Turn turn(reactor);
    rendezvous::PeerPool& links = shared.worker_host->worker().peer_pool();
    const Platform node = shared.worker_host->node().platform();
    impl->port = shared.worker_host->node().Make<SharedPort>(
        node.scheduler,
        [&links](std::unique_ptr<Socket> socket) { links.Admit(std::move(socket)); },
        [&acceptor = *impl->acceptor](const std::unique_ptr<Socket>& socket) {
          rpc::HandOver(acceptor, *socket);
        });
    const auto listen = [&](std::string_view at) { return impl->port->Listen(node.network, at); };
    PLAIT_TRY(const std::string listening, address.port != 0
                                               ? listen(resolved.ToString())
                                               : ListenOnFreePort(address.host, settings, listen));
    address.port = SocketAddress::Parse(listening)->port();
    links.ListenThrough(TcpAddress(outward, address.port));
  }
  impl->address = address.ToString();
  impl->outward_host = outward;
  impl->health->Await();
  rpc::Session::Await(shared);
  rpc::Unary<v1::KeepAliveRequest, v1::KeepAliveReply, &rpc::Service::RequestKeepAlive>::Await(
      shared);
  rpc::Unary<v1::Empty, v1::Stats, &rpc::Service::RequestGetStats>::Await(shared);
  PLAIT_TRY(impl->thread, StartThread("plait-grpc", [&shared] { rpc::Serve(*shared.queue); }));
  return Server(std::move(impl));
}

Server::Server(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Server::Server(Server&&) noexcept = default;
Server::~Server() = default;

const std::string& Server::outward_host() const { return impl_->outward_host; }

const std::string& Server::address() const { return impl_->address; }

}  // namespace plait
