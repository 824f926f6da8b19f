#include "remote/in_process/pipe.h"

namespace plait::eager {
namespace {

struct Shared final : ReplyWriter, std::enable_shared_from_this<Shared> {
  Shared(Worker& served, Stream::Events& heard, TaskPosters given)
      : worker(served), events(&heard), posters(std::move(given)) {}

  void Tell(std::function<void(Stream::Events&)> news) {
    posters.to_client([self = shared_from_this(), news = std::move(news)] {
      if (self->events != nullptr) news(*self->events);
    });
  }
  void Write(Reply reply) override {
    Tell([reply = std::move(reply)](Stream::Events& to) mutable { to.OnReply(std::move(reply)); });
  }
  void End(const Status& status) override {
    Tell([status](Stream::Events& to) { to.OnBroken(status); });
    Release();
  }
  void Release() { const auto last = std::exchange(kept, nullptr); }

  Worker& worker;
  Stream::Events* events;  // On the client's side.
  const TaskPosters posters;
  // On the worker's side. A context that has not ended needs its ReplyWriter.
  std::shared_ptr<Context> context;
  std::shared_ptr<Shared> kept;
};

class Pipe final : public Stream {
 public:
  explicit Pipe(std::shared_ptr<Shared> shared) : shared_(std::move(shared)) {}
  ~Pipe() override {
    shared_->events = nullptr;
    shared_->posters.to_worker([shared = shared_] {
      if (const auto context = std::exchange(shared->context, nullptr)) context->End({}, true);
      shared->Release();
    });
  }

  bool writable() const override { return true; }

  void Write(Request request) override {
    shared_->posters.to_worker([shared = shared_, request = std::move(request)]() mutable {
      if (!shared->context) {
        shared->context = shared->worker.Accept(*shared);
        shared->kept = shared;
      }
      shared->context->Take(std::move(request));
    });
  }

  void Ping(std::uint64_t context) override {
    shared_->posters.to_worker([shared = shared_, context] {
      shared->Tell(
          [status = shared->worker.KeepAlive(context).status()](Events& to) { to.OnPong(status); });
    });
  }

 private:
  const std::shared_ptr<Shared> shared_;
};

class BrokenPipe final : public Stream {
 public:
  BrokenPipe(Scheduler& scheduler, Events& events, Status cause) : timer_(scheduler) {
    timer_.Start({}, [&events, cause = std::move(cause)] { events.OnBroken(cause); });
  }
  bool writable() const override { return true; }
  void Write(Request /*lost*/) override {}
  void Ping(std::uint64_t /*lost*/) override {}

 private:
  Timer timer_;
};

}  // namespace

std::unique_ptr<Stream> MakePipe(Worker& worker, Stream::Events& events, TaskPosters posters) {
  return std::make_unique<Pipe>(std::make_shared<Shared>(worker, events, std::move(posters)));
}

std::unique_ptr<Stream> MakeBrokenPipe(Scheduler& scheduler, Stream::Events& events, Status cause) {
  return std::make_unique<BrokenPipe>(scheduler, events, std::move(cause));
}

}  // namespace plait::eager
