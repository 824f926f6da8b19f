#include "transport/ucx/link.h"

#ifdef PLAIT_HAS_UCX

#include "base/try.h"
#include "transport/socket_address.h"
#include "transport/stream_link.h"
#include "transport/ucx/engine.h"

namespace plait {
namespace {

class UcxStream final : public ByteStream {
 public:
  UcxStream(std::shared_ptr<ucx::Engine> engine, ucx::Stream& stream)
      : engine_(std::move(engine)), stream_(stream) {}
  ~UcxStream() override { engine_->Close(stream_); }

  Result<std::size_t> Read(std::span<const iovec> parts) override {
    return engine_->Read(stream_, parts);
  }
  Result<std::size_t> Write(std::span<const iovec> parts) override {
    return engine_->Write(stream_, parts);
  }
  bool Arm(bool writable, pollfd& watch) override {
    watch = {stream_.doorbell.fd(), POLLIN, 0};
    return engine_->Arm(stream_, writable);
  }
  std::size_t Unconfirmed() const override { return engine_->Unconfirmed(stream_); }

 private:
  const std::shared_ptr<ucx::Engine> engine_;
  ucx::Stream& stream_;
};

}  // namespace

Status CheckUcx() { return ucx::Library::Get().status(); }

Result<std::unique_ptr<Link>> MakeUcxLink(std::unique_ptr<Socket> control, PortRange ports) {
  PLAIT_TRY(const SocketAddress remote, SocketAddress::Parse(control->remote()));
  PLAIT_TRY(std::shared_ptr<ucx::Engine> engine, ucx::Engine::Share(remote.loopback(), ports));
  PLAIT_TRY(ucx::Stream * stream, engine->Open(std::move(control)));
  return MakeStreamLink(std::make_unique<UcxStream>(std::move(engine), *stream), "ucx");
}

}  // namespace plait

#else

namespace plait {

Status CheckUcx() {
  return {Code::kFailedPrecondition,
          "this Plait was built without UCX: install libucx-dev, and build it again"};
}

Result<std::unique_ptr<Link>> MakeUcxLink(std::unique_ptr<Socket> /*control*/,
                                          PortRange /*ports*/) {
  return CheckUcx();
}

}  // namespace plait

#endif
