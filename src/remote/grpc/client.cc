// A client's streams over gRPC.
//
// A thread that waits for a value takes the completions itself, which saves waking another. The
// fleet's own thread stands back while that goes on, and does it the rest of the time.

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <plait/worker.grpc.pb.h>

#include "base/event_loop.h"
#include "base/log.h"
#include "base/mutex.h"
#include "remote/client/driver.h"
#include "remote/grpc/credentials.h"
#include "remote/grpc/entry.h"
#include "remote/grpc/plumbing.h"
#include "remote/grpc/spawner.h"
#include "remote/in_process/pipe.h"
#include "remote/protocol/address.h"

namespace plait {
namespace rpc {
namespace {

std::shared_ptr<grpc::Channel> OpenChannel(const eager::Address& address,
                                           const Settings& settings) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(eager::kLongestMessage);
  // A connection of its own, so that a worker that has come back is not met with a back-off.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  return grpc::CreateCustomChannel("dns:///" + address.ToString(), ClientCredentials(settings.tls),
                                   arguments);
}

void Sign(grpc::ClientContext& call, const std::string& token) {
  if (!token.empty()) call.AddMetadata(kTokenKey, "Bearer " + token);
}

// It outlives its Stream until gRPC has returned all its tags, but then starts nothing more.
class ClientSession : public std::enable_shared_from_this<ClientSession> {
 public:
  ClientSession(Reactor& reactor, grpc::CompletionQueue& queue, const eager::Address& address,
                const Settings& settings, eager::Stream::Events& events)
      : reactor_(reactor),
        queue_(queue),
        channel_(OpenChannel(address, settings)),
        token_(settings.token),
        events_(&events) {
    Sign(call_, token_);
    call_.set_initial_metadata_corked(true);  // It goes with the first request.
    stream_ = grpc::GenericStub(channel_).PrepareCall(&call_, "/plait.v1.Worker/Session", &queue_);
    stream_->StartCall(nullptr);
  }

  bool writable() const { return !writing_; }

  void Write(const eager::Request& request) {
    writing_ = true;
    const Result<grpc::ByteBuffer> bytes = Serialize<v1::Request>(request);
    if (!bytes.ok()) return Break(bytes.status());
    stream_->Write(*bytes, written_.For(shared_from_this()));
    if (request.opening) stream_->Read(&incoming_, read_.For(shared_from_this()));
  }

  void Ping(std::uint64_t context) {
    ping_ = std::make_unique<Pinging>();
    Sign(ping_->call, token_);
    v1::KeepAliveRequest request;
    request.set_context(context);
    ping_->reader = v1::Worker::Stub(channel_).AsyncKeepAlive(&ping_->call, request, &queue_);
    ping_->reader->Finish(&ping_->reply, &ping_->status, ponged_.For(shared_from_this()));
  }

  void Leave() {
    events_ = nullptr;
    call_.TryCancel();
    if (ping_) ping_->call.TryCancel();
  }

 private:
  struct Pinging {
    grpc::ClientContext call;
    std::unique_ptr<grpc::ClientAsyncResponseReader<v1::KeepAliveReply>> reader;
    v1::KeepAliveReply reply;
    grpc::Status status;
  };

  void Break(const Status& cause) {
    own_cause_ = cause;
    call_.TryCancel();
  }

  void OnRead(bool ok) {
    Result<eager::Reply> reply = eager::Reply();
    if (ok) reply = Parse<v1::Reply, eager::Reply>(incoming_);
    const Reactor::Turn turn(reactor_);
    if (events_ == nullptr) return;
    if (!reply.ok()) Break(eager::Violation(reply.status().message()));
    if (!ok || !reply.ok()) return stream_->Finish(&status_, finished_.For(shared_from_this()));
    events_->OnReply(*std::move(reply));
    if (events_ != nullptr) stream_->Read(&incoming_, read_.For(shared_from_this()));
  }

  // A failure shows in the read.
  void OnWritten(bool ok) {
    const Reactor::Turn turn(reactor_);
    writing_ = !ok;
    if (ok && events_ != nullptr) events_->OnWritable();
  }

  void OnFinished(bool /*always*/) {
    const Reactor::Turn turn(reactor_);
    const Status cause = own_cause_.ok() ? FromGrpc(status_) : own_cause_;
    if (events_ == nullptr) return;
    events_->OnBroken(cause.ok() ? Status(Code::kUnavailable, "it ended the stream") : cause);
  }

  void OnPonged(bool /*always*/) {
    const Reactor::Turn turn(reactor_);
    const Status status = FromGrpc(std::exchange(ping_, nullptr)->status);
    if (events_ != nullptr) events_->OnPong(status);
  }

  Reactor& reactor_;
  grpc::CompletionQueue& queue_;
  const std::shared_ptr<grpc::Channel> channel_;
  const std::string token_;
  eager::Stream::Events* events_;
  grpc::ClientContext call_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  grpc::ByteBuffer incoming_;
  grpc::Status status_;
  Status own_cause_;
  std::unique_ptr<Pinging> ping_;
  bool writing_ = false;
  Tag read_{[this](bool ok) { OnRead(ok); }};
  Tag written_{[this](bool ok) { OnWritten(ok); }};
  Tag finished_{[this](bool ok) { OnFinished(ok); }};
  Tag ponged_{[this](bool ok) { OnPonged(ok); }};
};

class GrpcStream final : public eager::Stream {
 public:
  explicit GrpcStream(std::shared_ptr<ClientSession> session) : session_(std::move(session)) {}
  ~GrpcStream() override { session_->Leave(); }

  bool writable() const override { return session_->writable(); }
  void Write(eager::Request request) override { session_->Write(request); }
  void Ping(std::uint64_t context) override { session_->Ping(context); }

 private:
  const std::shared_ptr<ClientSession> session_;
};

class GrpcFleet final : public eager::Fleet {
 public:
  // With `workers`, it can start them.
  static eager::Driver::MakeFleet Maker(const WorkerOptions* workers) {
    return [workers](Reactor& reactor, const Settings& settings) -> Result<std::unique_ptr<Fleet>> {
      PLAIT_RETURN_IF_ERROR(CheckToken(settings.token));
      PLAIT_RETURN_IF_ERROR(StartGrpc());
      auto fleet = std::make_unique<GrpcFleet>(reactor, settings);
      if (workers != nullptr) {
        PLAIT_TRY(fleet->spawner_, Spawner::Create(*workers, settings.token));
      }
      PLAIT_TRY(fleet->thread_, StartThread("plait-grpc", [self = fleet.get()] { self->Serve(); }));
      return {std::move(fleet)};
    };
  }

  GrpcFleet(Reactor& reactor, Settings settings)
      : reactor_(reactor), settings_(std::move(settings)) {}

  const Settings& settings() const { return settings_; }

  Result<std::vector<std::string>> Spawn(const std::vector<std::pair<std::string, int>>& tasks,
                                         const std::function<bool()>& interrupted) override {
    if (!spawner_) return Invalid("this cluster did not start its workers, so it needs an address");
    return spawner_->Spawn(tasks, interrupted);
  }

  std::unique_ptr<eager::Stream> Dial(const std::string& text,
                                      eager::Stream::Events& events) override {
    const Result<eager::Address> address = eager::Address::Parse(text);
    if (!address.ok()) return MakeBrokenPipe(reactor_, events, address.status());
    return std::make_unique<GrpcStream>(
        std::make_shared<ClientSession>(reactor_, queue_, *address, settings_, events));
  }

  void Hurry() override {
    if (polling_.load() || hurried_.exchange(true)) return;
    const MutexLock lock(mutex_);
    roused_.notify_one();
  }

  void Help(const std::atomic<bool>& done, TimePoint until) override {
    TimePoint news = SystemClock().Now();
    TimePoint now = news;
    do {
      helped_.store(now);
      // Taking a completion from under the fleet's thread would keep that from standing back.
      const bool moved =
          !polling_.load() && DispatchIfAny(queue_) == grpc::CompletionQueue::GOT_EVENT;
      if (done.load(std::memory_order_acquire)) return;
      if (!moved) sched_yield();
      now = SystemClock().Now();
      if (moved) news = now;
    } while (now < until && now - news < kLinger);
    helped_.store({});
    Hurry();
  }

  void Stop() override {
    queue_.Shutdown();
    helped_.store({});
    Hurry();
    thread_.join();
    if (spawner_) spawner_->Stop();
  }

 private:
  void Serve() {
    constexpr Duration kStandBack = std::chrono::milliseconds(1);
    while (true) {
      while (!hurried_.load() && SystemClock().Now() < helped_.load() + kStandBack) {
        MutexLock lock(mutex_);
        if (!hurried_.load()) roused_.Wait(mutex_, SystemClock().Now() + kStandBack);
      }
      void* tag = nullptr;
      bool ok = false;
      polling_.store(true);
      hurried_.store(false);
      if (!queue_.Next(&tag, &ok)) return;
      polling_.store(false);
      Tag::Dispatch(tag, ok);
    }
  }

  Reactor& reactor_;
  const Settings settings_;
  std::unique_ptr<Spawner> spawner_;
  grpc::CompletionQueue queue_;
  std::thread thread_;

  // These only steer who polls. They publish nothing, and a stale one costs at most kStandBack.
  std::atomic<bool> polling_{false};
  std::atomic<bool> hurried_{false};
  std::atomic<TimePoint> helped_{};
  Mutex mutex_;  // Only for the wait.
  Condition roused_;
};

Result<grpc::Status> GetStats(const std::string& address, const Settings& settings,
                              std::chrono::seconds patience, v1::Stats& stats) {
  PLAIT_RETURN_IF_ERROR(CheckToken(settings.token));
  PLAIT_TRY(const eager::Address parsed, eager::Address::Parse(address));
  PLAIT_RETURN_IF_ERROR(StartGrpc());
  grpc::ClientContext call;
  Sign(call, settings.token);
  call.set_deadline(std::chrono::system_clock::now() + patience);
  return v1::Worker::Stub(OpenChannel(parsed, settings)).GetStats(&call, {}, &stats);
}

// One that refuses the token counts, so that joining it reports that.
bool IsWorker(const std::string& address, const Settings& settings) {
  v1::Stats unused;
  const Result<grpc::Status> status = GetStats(address, settings, std::chrono::seconds(2), unused);
  return status.ok() && (status->ok() || status->error_code() == grpc::UNAUTHENTICATED);
}

// A TF_CONFIG may list programs like this one beside the workers.
struct Tasks {
  std::vector<eager::Driver::Member> workers;
  std::vector<eager::Driver::Member> doubtful;
};

Tasks SortTasks(const ClusterSpec& spec) {
  std::vector<eager::Driver::Member> of_other_jobs;
  std::vector<eager::Driver::Member> siblings;
  std::vector<eager::Driver::Member> trainers;
  for (const auto& [job, tasks] : spec.jobs) {
    const bool leads =
        !spec.own_job.empty() && (job == "chief" || job == "master" || job == "evaluator");
    for (const auto& [task, address] : tasks) {
      if (leads || (job == spec.own_job && task == spec.own_task)) {
        trainers.push_back({job, task, address});
      } else {
        (job == spec.own_job ? siblings : of_other_jobs).push_back({job, task, address});
      }
    }
  }
  if (of_other_jobs.empty()) return siblings.empty() ? Tasks{trainers} : Tasks{siblings, trainers};
  siblings.insert(siblings.end(), trainers.begin(), trainers.end());
  return {of_other_jobs, siblings};
}

}  // namespace

extern "C" const EntryPoints plait_rpc_entry_points = {Connect, StartLocalCluster};

}  // namespace rpc

Result<Cluster> Connect(const ClusterSpec& spec, const ClusterOptions& options) {
  PLAIT_TRY(const auto driver,
            eager::Driver::Create(options, false, rpc::GrpcFleet::Maker(nullptr)));
  Cluster cluster(driver);
  auto [workers, trainers] = rpc::SortTasks(spec);
  PLAIT_RETURN_IF_ERROR(driver->Join(std::move(workers)));
  const Settings& settings = static_cast<const rpc::GrpcFleet&>(*driver->fleet).settings();
  // A job is of workers or of trainers, so one of its tasks answers for it.
  std::map<std::string, bool> serves;
  for (const auto& [job, task, address] : trainers) {
    if (serves.contains(job)) continue;
    const auto& tasks = spec.jobs.at(job);
    const auto own = job == spec.own_job ? tasks.find(spec.own_task) : tasks.end();
    serves[job] = rpc::IsWorker(own == tasks.end() ? address : own->second, settings);
    if (!serves[job])
      Log(LogLevel::kInfo, "no worker answers for the job \"{}\" of TF_CONFIG", job);
  }
  std::erase_if(trainers, [&](const eager::Driver::Member& task) { return !serves[task.job]; });
  if (!trainers.empty()) PLAIT_RETURN_IF_ERROR(driver->Join(std::move(trainers)));
  return cluster;
}

Result<Cluster> StartLocalCluster(const std::map<std::string, int>& jobs,
                                  const WorkerOptions& workers, const ClusterOptions& options) {
  PLAIT_TRY(const auto driver,
            eager::Driver::Create(options, true, rpc::GrpcFleet::Maker(&workers)));
  Cluster cluster(driver);
  PLAIT_RETURN_IF_ERROR(driver->Populate(jobs));
  return cluster;
}

Result<WorkerStats> AskWorker(const std::string& address) {
  PLAIT_TRY(const Settings settings, Settings::FromEnvironment());
  v1::Stats wire;
  PLAIT_TRY(const grpc::Status status,
            rpc::GetStats(address, settings, std::chrono::seconds(5), wire));
  if (status.error_code() == grpc::DEADLINE_EXCEEDED) {
    return Status(Code::kPeerFailed, "it has not answered for 5 s");
  }
  PLAIT_RETURN_IF_ERROR(rpc::FromGrpc(status));
  WorkerStats stats = rpc::Decode(wire);
  stats.address = address;
  return stats;
}

}  // namespace plait
