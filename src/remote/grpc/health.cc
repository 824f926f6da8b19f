#include "remote/grpc/health.h"

#include <google/protobuf/wrappers.pb.h>

#include "remote/grpc/plumbing.h"

namespace plait::rpc {

// Each of the service's two messages has one field, and so the form of a wrapper.
class Health::Rpc : public std::enable_shared_from_this<Rpc> {
 public:
  explicit Rpc(Health& health) : health_(health) {}

  void Await() {
    call_.AsyncNotifyWhenDone(done_.For(shared_from_this()));
    health_.service_.RequestCall(&call_, &stream_, &health_.queue_, &health_.queue_,
                                 begun_.For(shared_from_this()));
  }

 private:
  static constexpr int kServing = 1;
  static constexpr int kServiceUnknown = 3;

  bool watches() const { return call_.method() == "/grpc.health.v1.Health/Watch"; }

  void OnBegun(bool ok) {
    if (!ok) return done_.Abandon();
    const Reactor::Turn turn(health_.reactor_);
    if (health_.stopped_) return;
    health_.Await();
    if (watches() || call_.method() == "/grpc.health.v1.Health/Check") {
      return stream_.Read(&incoming_, read_.For(shared_from_this()));
    }
    stream_.Finish({grpc::UNIMPLEMENTED, "no such method"}, sent_.For(shared_from_this()));
  }

  void OnRead(bool ok) {
    const Reactor::Turn turn(health_.reactor_);
    if (health_.stopped_) return;
    google::protobuf::BytesValue service;
    const bool known =
        ok &&
        grpc::GenericDeserialize<grpc::ProtoBufferReader, decltype(service)>(&incoming_, &service)
            .ok() &&
        (service.value().empty() || service.value() == "plait.v1.Worker");
    google::protobuf::Int32Value status;
    status.set_value(known ? kServing : kServiceUnknown);
    grpc::Slice slice(status.SerializeAsString());
    const grpc::ByteBuffer answer(&slice, 1);
    void* tag = sent_.For(shared_from_this());
    if (watches()) return stream_.Write(answer, tag);
    known ? stream_.WriteAndFinish(answer, {}, grpc::Status::OK, tag)
          : stream_.Finish({grpc::NOT_FOUND, "no such service"}, tag);
  }

  Health& health_;
  grpc::GenericServerContext call_;
  grpc::GenericServerAsyncReaderWriter stream_{&call_};
  grpc::ByteBuffer incoming_;
  Tag begun_{[this](bool ok) { OnBegun(ok); }};
  Tag read_{[this](bool ok) { OnRead(ok); }};
  Tag sent_{[](bool /*either*/) {}};
  Tag done_{[](bool /*always*/) {}};
};

Health::Health(grpc::ServerBuilder& builder, grpc::ServerCompletionQueue& queue, Reactor& reactor)
    : queue_(queue), reactor_(reactor) {
  builder.RegisterAsyncGenericService(&service_);
}

void Health::Await() { std::make_shared<Rpc>(*this)->Await(); }

}  // namespace plait::rpc
