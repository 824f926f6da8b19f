#include "collective/join.h"

#include <unistd.h>

#include <thread>

#include "base/log.h"
#include "base/try.h"
#include "base/wording.h"
#include "bootstrap/launcher_report.h"
#include "collective/epoch.h"
#include "membership/join_client.h"
#include "node/host.h"
#include "transport/socket_address.h"

namespace plait {
namespace {

// For when those who had the addresses have just gone, and others have yet to take them.
constexpr Duration kTimeToFindMember = std::chrono::seconds(5);
constexpr Duration kBetweenDials = std::chrono::milliseconds(50);

class Newcomer {
 public:
  Newcomer(std::shared_ptr<Node> node, const Settings& settings, const InitOptions& options)
      : node_(std::move(node)), settings_(settings), options_(options) {}

  // Null if it is worth trying again. Then `setback` says what has happened.
  Result<std::shared_ptr<Group::Impl>> TryOnce(std::span<const std::string> addresses) {
    const std::vector<std::string> resolved = Resolve(addresses);
    if (resolved.empty()) return std::shared_ptr<Group::Impl>();
    const auto client = node_->Make<JoinClient>(node_->platform(), JoinTerms(settings_));
    const Result<JoinClient::Answer> answer = OnNode([&] { return client->Dial(resolved); });
    if (!answer.ok()) return Setback(answer.status());
    member_ = answer->offer.member;

    PLAIT_TRY(const std::shared_ptr<Runtime> runtime, Runtime::Create());
    PLAIT_TRY(const JoinRequest request, ListenFor(*answer, runtime->membership()));
    Log(LogLevel::kInfo, "waiting at {} to be admitted", member_);
    const Result<JoinClient::Admission> admission = OnNode([&] { return client->Apply(request); });
    last_answer_ = SystemClock().Now();
    if (!admission.ok()) return Setback(admission.status());
    return Enter(runtime, *admission);
  }

  Status CheckPatience() {
    const Duration waited = SystemClock().Now() - start_;
    if (options_.interrupted && options_.interrupted()) return {Code::kCancelled, "interrupted"};
    const auto state = [&] {
      return member_.empty()
                 ? "no member has answered"
                 : fmt::format("{} has answered, but the members have not called grow()", member_);
    };
    if (waited >= options_.timeout)
      return {Code::kDeadlineExceeded,
              fmt::format("after {:g} s, {}", Seconds(options_.timeout), state())};
    if (waited >= settings_.stall_warning && !std::exchange(warned_, true)) {
      Log(LogLevel::kWarning, "this process has waited {:g} s to join: {}",
          Seconds(settings_.stall_warning), state());
    }
    return {};
  }

  bool answered() const { return !member_.empty(); }
  Duration unanswered_for() const { return SystemClock().Now() - last_answer_; }
  const Status& setback() const { return setback_; }

 private:
  // The node's thread must not wait for a name.
  std::vector<std::string> Resolve(std::span<const std::string> addresses) {
    std::vector<std::string> resolved;
    for (const std::string& given : addresses) {
      const Result<SocketAddress> address = SocketAddress::Parse(given);
      address.ok() ? resolved.push_back(address->ToString()) : void(setback_ = address.status());
    }
    return resolved;
  }

  Result<std::shared_ptr<Group::Impl>> Setback(const Status& why) {
    if (why.code() != Code::kUnavailable) return why;
    setback_ = why;
    return std::shared_ptr<Group::Impl>();
  }

  template <typename T>
  Status Await(const Future<T>& future) {
    while (!future.WaitFor(std::chrono::milliseconds(20))) PLAIT_RETURN_IF_ERROR(CheckPatience());
    return {};
  }

  template <typename Begin>
  auto OnNode(Begin begin) -> std::decay_t<decltype(begin().Wait())> {
    std::optional<decltype(begin())> future;
    node_->platform().scheduler.Run([&] { future = begin(); });
    PLAIT_RETURN_IF_ERROR(Await(future.value()));
    return future.value().Wait();
  }

  Result<JoinRequest> ListenFor(const JoinClient::Answer& answer, Membership& membership) const {
    const JoinOffer& offer = answer.offer;
    if (offer.tls != (settings_.tls != nullptr)) {
      return Status(
          Code::kMismatch,
          fmt::format("{} TLS and {} does not: set PLAIT_TLS_CA and the rest on all or on none",
                      offer.tls ? "the job uses" : "this process uses",
                      offer.tls ? "this process" : "the job"));
    }
    const bool by_unix = answer.address.starts_with("unix:");
    const std::string host_id = by_unix ? offer.host_id : HostIdWith(HostId(), HashOfAddresses());
    const bool ucx = settings_.transport == Transport::kUcx;
    const Reach needed = host_id != offer.host_id                        ? Reach::kOutward
                         : ucx || settings_.transport == Transport::kTcp ? Reach::kLoopback
                                                                         : Reach::kUnix;
    const Reach reach = std::max(needed, offer.reach);
    if (reach == Reach::kOutward && settings_.transport == Transport::kShm)
      return Invalid("this process has PLAIT_TRANSPORT=shm, but with it the job spans hosts");
    PLAIT_TRY(const SocketAddress dialled, SocketAddress::Parse(answer.address));
    const bool spans = offer.reach == Reach::kOutward;
    PLAIT_TRY(const std::string host,
              HostFor(reach, "", spans || by_unix ? offer.tcp_host : dialled.host(), settings_));
    PLAIT_TRY(const Addresses own, ListenAnew(membership, host, settings_));
    // As at start-up, UCX takes all links only on a single host.
    const Transport transport = !ucx                       ? settings_.transport
                                : reach == Reach::kOutward ? Transport::kAuto
                                                           : Transport::kTcp;
    return JoinRequest{{.host_name = HostName(),
                        .pid = getpid(),
                        .transport = transport,
                        .unix_address = own.unix_address,
                        .tcp_address = own.tcp_address,
                        .ucx = ucx,
                        .host_id = host_id},
                       reach};
  }

  Result<std::shared_ptr<Group::Impl>> Enter(const std::shared_ptr<Runtime>& runtime,
                                             const JoinClient::Admission& admission) {
    const Roster& roster = *admission.survivors.roster;
    InitOptions options = options_;
    options.name = admission.group;
    PLAIT_TRY(std::shared_ptr<Group::Impl> member,
              EnterEpoch(runtime, admission.survivors, settings_, options, !roster.crowded,
                         settings_.threads > 0 ? settings_.threads : roster.threads));
    ReportAdmission();
    if (!settings_.join_addresses.empty())
      PLAIT_RETURN_IF_ERROR(member->OpenListener(true).status());
    start_ = SystemClock().Now();
    warned_ = true;  // The call warns for itself.
    GreetEpoch(*member, [this](const Future<>& greeted) { return Await(greeted); });
    return member;
  }

  const std::shared_ptr<Node> node_;
  const Settings& settings_;
  const InitOptions& options_;
  TimePoint start_ = SystemClock().Now();
  TimePoint last_answer_ = start_;
  std::string member_;  // The last that has answered.
  Status setback_;
  bool warned_ = false;
};

}  // namespace

Result<std::shared_ptr<Group::Impl>> JoinAt(std::span<const std::string> addresses, bool insist,
                                            const Settings& settings, const InitOptions& options) {
  PLAIT_RETURN_IF_ERROR(CheckGuarded(addresses, settings));
  PLAIT_TRY(std::shared_ptr<Node> node, Node::OfThisProcess());
  for (Newcomer newcomer(std::move(node), settings, options);;) {
    PLAIT_TRY(std::shared_ptr<Group::Impl> member, newcomer.TryOnce(addresses));
    if (member || (!insist && !newcomer.answered())) return member;
    if (newcomer.unanswered_for() >= kTimeToFindMember) {
      return Status(
          Code::kUnavailable,
          fmt::format("no member answers{}, so the job may have ended: {}",
                      newcomer.answered() ? " any more" : "", newcomer.setback().message()));
    }
    PLAIT_RETURN_IF_ERROR(newcomer.CheckPatience());
    std::this_thread::sleep_for(std::min(newcomer.unanswered_for(), kBetweenDials));
  }
}

}  // namespace plait
