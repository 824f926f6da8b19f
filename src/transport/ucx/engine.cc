#include "transport/ucx/engine.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "base/event_loop.h"
#include "base/mutex.h"
#include "base/random.h"
#include "base/try.h"
#include "base/wire.h"

namespace plait::ucx {
namespace {

constexpr unsigned kHandler = 0;
constexpr Duration kLinger = std::chrono::seconds(1);
constexpr std::size_t kWindow = 4 << 20;  // Written, and not yet read.
constexpr std::size_t kLargestPiece = 1 << 20;
constexpr std::size_t kLongestGreeting = 1 << 20;

Status Malformed() { return {Code::kInternal, "the other side broke the protocol"}; }

std::size_t Room(const Stream& stream) {
  if (stream.owes_a_byte) return stream.arrived_there == stream.written ? 1 : 0;
  return stream.peer ? kWindow - (stream.written - stream.read_there) : 0;
}

}  // namespace

Result<std::shared_ptr<Engine>> Engine::Share(bool local, PortRange ports) {
  static Mutex mutex;  // Guards `engines`.
  static auto* const engines = new std::map<std::pair<std::uint32_t, bool>, std::weak_ptr<Engine>>;
  const Result<Library>& library = Library::Get();
  if (!library.ok()) return library.status();
  const MutexLock lock(mutex);
  std::weak_ptr<Engine>& known = (*engines)[{fork_depth.load(std::memory_order_relaxed), local}];
  if (std::shared_ptr<Engine> engine = known.lock()) return engine;
  PLAIT_TRY(Doorbell doorbell, Doorbell::Create());
  const auto engine = std::make_shared<Engine>(*library, std::move(doorbell));
  PLAIT_RETURN_IF_ERROR(engine->Start(local, ports));
  known = engine;
  return engine;
}

Status Engine::Failure(const char* what, ucs_status_t status) const {
  if (status == UCS_OK) return {};
  return {Code::kUnavailable, fmt::format("UCX {}: {}", what, ucx_.ucs_status_string(status))};
}

Status Engine::Start(bool local, PortRange ports) {
  // A transport's own settings come only from the environment.
  if (ports.first != 0) {
    setenv("UCX_TCP_PORT_RANGE", fmt::format("{}-{}", ports.first, ports.last).c_str(), 0);
  }
  ucp_config_t* config = nullptr;
  PLAIT_RETURN_IF_ERROR(
      Failure("has bad settings", ucx_.ucp_config_read(nullptr, nullptr, &config)));
  if (local && std::getenv("UCX_TLS") == nullptr && std::getenv("UCX_NET_DEVICES") == nullptr) {
    ucx_.ucp_config_modify(config, "TLS", "tcp");
    ucx_.ucp_config_modify(config, "NET_DEVICES", "lo");
  }
  const ucp_params_t wishes = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                               .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
  const ucs_status_t made =
      ucx_.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &wishes, config, &context_);
  ucx_.ucp_config_release(config);
  PLAIT_RETURN_IF_ERROR(Failure("cannot start (see UCX_TLS and UCX_NET_DEVICES)", made));
  const ucp_worker_params_t threads = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                       .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  PLAIT_RETURN_IF_ERROR(
      Failure("cannot make a worker", ucx_.ucp_worker_create(context_, &threads, &worker_)));

  const ucp_am_handler_param_t handler = {
      .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                    UCP_AM_HANDLER_PARAM_FIELD_ARG,
      .id = kHandler,
      .cb =
          [](void* self, const void* header, std::size_t header_size, void* data, std::size_t size,
             const ucp_am_recv_param_t* how) {
            Envelope envelope{};
            if (header_size != sizeof envelope) return UCS_OK;
            std::memcpy(&envelope, header, sizeof envelope);
            Engine& engine = *static_cast<Engine*>(self);
            engine.mutex_.AssertHeld();
            return engine.Receive(envelope, data, size,
                                  (how->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0);
          },
      .arg = this};
  PLAIT_RETURN_IF_ERROR(
      Failure("takes no messages", ucx_.ucp_worker_set_am_recv_handler(worker_, &handler)));
  PLAIT_RETURN_IF_ERROR(Failure("cannot sleep", ucx_.ucp_worker_get_efd(worker_, &events_)));
  ucp_address_t* address = nullptr;
  std::size_t size = 0;
  PLAIT_RETURN_IF_ERROR(
      Failure("has no address", ucx_.ucp_worker_get_address(worker_, &address, &size)));
  address_.assign(reinterpret_cast<const char*>(address), size);
  ucx_.ucp_worker_release_address(worker_, address);
  PLAIT_TRY(thread_, StartThread("plait-ucx", [this] { Serve(); }));
  return {};
}

Engine::~Engine() {
  if (thread_.joinable()) {
    {
      const MutexLock lock(mutex_);
      stopping_ = true;
    }
    doorbell_.Ring();
    thread_.join();
  }
  for (const auto& [address, peer] : peers_) Disconnect(*peer);
  if (worker_ != nullptr) ucx_.ucp_worker_destroy(worker_);
  if (context_ != nullptr) ucx_.ucp_cleanup(context_);
}

void Engine::Serve() {
  std::vector<pollfd> watches;
  while (true) {
    MutexLock lock(mutex_);
    if (stopping_ && streams_.empty()) return;
    const bool moved = Progress();
    std::erase_if(peers_, [this](const auto& entry) {
      mutex_.AssertHeld();
      if (!entry.second->failure.ok()) Disconnect(*entry.second);
      return entry.second->endpoint == nullptr;
    });
    // The control connections are few, and say something only at the start and at the end.
    const bool control_news = std::ranges::any_of(
        watches, [this](const pollfd& it) { return it.fd != events_ && it.revents != 0; });
    if (control_news) doorbell_.Clear();
    bool lingering = false;
    std::erase_if(streams_, [&](const auto& entry) {
      mutex_.AssertHeld();
      Stream& stream = streams_.at(entry.first);
      lingering |= stream.linger_until != kNever;
      return stream.linger_until != kNever &&
             ((Ask(stream) == 0 && !(stream.awaits_a_farewell && stream.ended.ok())) ||
              SystemClock().Now() > stream.linger_until);
    });
    if (stopping_ && streams_.empty()) return;
    watches = {{events_, POLLIN, 0}, {doorbell_.fd(), POLLIN, 0}};
    for (auto& [number, stream] : streams_) {
      if (control_news && stream.ended.ok()) stream.ended = Greet(stream);
      Tend(stream);
      if (stream.ended.ok())
        stream.control->Arm(!stream.unsent_greeting.empty(), watches.emplace_back());
    }
    const bool sleeps = !moved && ucx_.ucp_worker_arm(worker_) == UCS_OK;
    lock.unlock();
    poll(watches.data(), watches.size(), !sleeps ? 0 : lingering ? 20 : -1);
    if (!sleeps) std::this_thread::yield();
  }
}

bool Engine::Progress() {
  constexpr int kMostRounds = 16;
  int rounds = 0;
  while (rounds < kMostRounds && ucx_.ucp_worker_progress(worker_) != 0) ++rounds;
  if (rounds == 0) return false;
  for (auto& [number, stream] : streams_) Tend(stream);
  return true;
}

// Answers the peer, and wakes whoever sleeps on the stream.
void Engine::Tend(Stream& stream) {
  if (stream.peer && stream.ended.ok() && !stream.peer->failure.ok()) {
    stream.ended = stream.peer->failure.WithContext(stream.control->remote());
  }
  if (stream.peer && stream.question != 0 && stream.arrived >= stream.question) {
    stream.question = 0;
    Send(stream, Kind::kArrived, stream.arrived);
  }
  if (stream.peer && std::exchange(stream.owes_a_goodbye, false))
    Send(stream, Kind::kGoodbye, stream.arrived);
  if (stream.peer && std::exchange(stream.owes_a_farewell, false))
    Send(stream, Kind::kFarewell, stream.arrived);
  if (stream.armed && (stream.read < stream.arrived || !stream.ended.ok() ||
                       (stream.wants_room && Room(stream) > 0))) {
    stream.armed = false;
    stream.doorbell.Ring();
  }
}

Result<Stream*> Engine::Open(std::unique_ptr<Socket> control) {
  PLAIT_TRY(Doorbell doorbell, Doorbell::Create());
  const MutexLock lock(mutex_);
  // Only the peer learns it, so nobody else who reaches UCX can write to the stream.
  const auto number = WireReader(SystemRandom().Bytes(8)).Get<std::uint64_t>();
  std::string greeting =
      WireWriter().PutString(WireWriter().Put(number).PutRaw(address_).bytes()).bytes();
  doorbell_.Ring();
  return &streams_
              .emplace(number, Stream{std::move(control), std::move(doorbell), std::move(greeting)})
              .first->second;
}

// A greeting is a string: the sender's number for the stream, and its worker's address.
Status Engine::Greet(Stream& stream) {
  if (std::string& unsent = stream.unsent_greeting; !unsent.empty()) {
    const iovec part = Part(unsent.data(), unsent.size());
    PLAIT_TRY(const std::size_t written, stream.control->Write({&part, 1}));
    unsent.erase(0, written);
  }
  char buffer[4096];
  const iovec part = Part(buffer, sizeof buffer);
  PLAIT_TRY(const std::size_t read, stream.control->Read({&part, 1}));
  if (read == 0) return {};
  if (stream.peer || stream.greeting.append(buffer, read).size() > kLongestGreeting)
    return Malformed();
  WireReader reader(stream.greeting);
  const std::string_view body = reader.GetString();
  if (!reader.Finished()) return {};
  if (body.size() <= sizeof stream.number_there) return Malformed();
  stream.number_there = WireReader(body).Get<std::uint64_t>();
  const auto peer = Connect(std::string(body.substr(sizeof stream.number_there)));
  if (!peer.ok()) return peer.status().WithContext(stream.control->remote());
  stream.peer = *peer;
  return {};
}

Result<std::shared_ptr<Peer>> Engine::Connect(const std::string& address) {
  if (const auto known = peers_.find(address); known != peers_.end()) return known->second;
  const auto peer = std::make_shared<Peer>();
  const auto on_failure = [](void* failed, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    static_cast<Peer*>(failed)->failure = {
        Code::kUnavailable,
        fmt::format("UCX lost it: {}", Library::Get()->ucs_status_string(status))};
  };
  const ucp_ep_params_t how = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                             UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                             UCP_EP_PARAM_FIELD_ERR_HANDLER,
                               .address = reinterpret_cast<const ucp_address_t*>(address.data()),
                               .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                               .err_handler = {on_failure, peer.get()}};
  PLAIT_RETURN_IF_ERROR(
      Failure("cannot reach it", ucx_.ucp_ep_create(worker_, &how, &peer->endpoint)));
  return peers_[address] = peer;
}

void Engine::Disconnect(Peer& peer) {
  const ucp_request_param_t at_once = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                       .flags = UCP_EP_CLOSE_FLAG_FORCE};
  void* request = ucx_.ucp_ep_close_nbx(std::exchange(peer.endpoint, nullptr), &at_once);
  if (!UCS_PTR_IS_PTR(request)) return;
  while (ucx_.ucp_request_check_status(request) == UCS_INPROGRESS)
    ucx_.ucp_worker_progress(worker_);
  ucx_.ucp_request_free(request);
}

void Engine::Close(Stream& stream) {
  const MutexLock lock(mutex_);
  stream.linger_until = SystemClock().Now() + kLinger;
  // The peer's bytes may have overtaken its greeting, without which it cannot be answered.
  stream.owes_a_goodbye = stream.awaits_a_farewell = stream.arrived > 0;
  Tend(stream);
  doorbell_.Ring();
}

void Engine::Send(Stream& stream, Kind kind, std::uint64_t count, Bytes bytes) {
  if (!stream.ended.ok() || stream.peer->endpoint == nullptr) return;
  auto parcel =
      std::make_unique<Parcel>(Parcel{*this, {stream.number_there, kind, count}, std::move(bytes)});
  const auto sent = [](void* request, ucs_status_t /*the endpoint fails too*/, void* owned) {
    std::unique_ptr<Parcel>(static_cast<Parcel*>(owned))->engine.ucx_.ucp_request_free(request);
  };
  const ucp_request_param_t how = {
      .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
      .cb = {.send = sent},
      .user_data = parcel.get()};
  void* request =
      ucx_.ucp_am_send_nbx(stream.peer->endpoint, kHandler, &parcel->envelope, sizeof(Envelope),
                           parcel->bytes.data.get(), parcel->bytes.size, &how);
  if (UCS_PTR_IS_ERR(request)) stream.ended = Failure("cannot send", UCS_PTR_STATUS(request));
  if (!UCS_PTR_IS_PTR(request)) return;
  static_cast<void>(parcel.release());  // NOLINT(bugprone-unused-return-value): `sent` frees it.
  doorbell_.Ring();
}

// If it is only `announced`, its bytes are still with the sender.
ucs_status_t Engine::Receive(const Envelope& envelope, void* data, std::size_t size,
                             bool announced) {
  if (size > kLargestPiece || !streams_.contains(envelope.stream)) return UCS_OK;
  Bytes bytes(size);
  if (!announced) {
    if (size > 0) std::memcpy(bytes.data.get(), data, size);
    Deliver(envelope, std::move(bytes));
    return UCS_OK;
  }
  auto* parcel = new Parcel{*this, envelope, std::move(bytes)};
  const auto landed = [](void* request, ucs_status_t status, std::size_t /*size*/, void* owned) {
    const std::unique_ptr<Parcel> whole(static_cast<Parcel*>(owned));
    Engine& engine = whole->engine;
    engine.mutex_.AssertHeld();
    if (status == UCS_OK) {
      engine.Deliver(whole->envelope, std::move(whole->bytes));
    } else if (const auto it = engine.streams_.find(whole->envelope.stream);
               it != engine.streams_.end()) {
      it->second.ended = engine.Failure("cannot receive", status);
    }
    if (request != nullptr) engine.ucx_.ucp_request_free(request);
  };
  const ucp_request_param_t how = {
      .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
      .cb = {.recv_am = landed},
      .user_data = parcel};
  void* request = ucx_.ucp_am_recv_data_nbx(worker_, data, parcel->bytes.data.get(), size, &how);
  if (!UCS_PTR_IS_PTR(request)) landed(nullptr, UCS_PTR_STATUS(request), size, parcel);
  return UCS_OK;
}

void Engine::Deliver(const Envelope& envelope, Bytes bytes) {
  const auto known = streams_.find(envelope.stream);
  if (known == streams_.end()) return;
  Stream& stream = known->second;
  const std::uint64_t count = envelope.count;
  if (envelope.kind == Kind::kQuestion) {
    stream.question = std::max(stream.question, count);
  } else if (envelope.kind != Kind::kData && count <= stream.written) {
    std::uint64_t& there = envelope.kind == Kind::kRead ? stream.read_there : stream.arrived_there;
    there = std::max(there, count);
    stream.owes_a_farewell |= envelope.kind == Kind::kGoodbye;
    stream.awaits_a_farewell &= envelope.kind != Kind::kFarewell;
    // The engine's thread, which ends a closed stream, may be asleep while another hears this.
    if (stream.linger_until != kNever) doorbell_.Ring();
  } else if (envelope.kind == Kind::kData && count >= stream.arrived && bytes.size > 0 &&
             count - stream.read <= kWindow - bytes.size) {
    auto piece = stream.pieces.emplace(count, std::move(bytes)).first;
    for (; piece != stream.pieces.end() && piece->first == stream.arrived; ++piece) {
      stream.arrived += piece->second.size;
    }
  } else {
    stream.ended = Malformed();
  }
}

Result<std::size_t> Engine::Read(Stream& stream, std::span<const iovec> parts) {
  const MutexLock lock(mutex_);
  if (stream.read == stream.arrived) Progress();
  if (stream.read == stream.arrived && !stream.ended.ok()) return stream.ended;
  const std::uint64_t before = stream.read;
  for (const iovec& part : parts) {
    for (std::size_t filled = 0; filled < part.iov_len && stream.read < stream.arrived;) {
      const auto& [begin, piece] = *stream.pieces.begin();
      const std::size_t skip = stream.read - begin;
      const std::size_t size = std::min(part.iov_len - filled, piece.size - skip);
      std::memcpy(static_cast<std::byte*>(part.iov_base) + filled, &piece.data[skip], size);
      filled += size;
      stream.read += size;
      if (skip + size == piece.size) stream.pieces.erase(stream.pieces.begin());
    }
  }
  if (stream.peer && stream.read - stream.told_read >= kWindow / 4) {
    Send(stream, Kind::kRead, stream.told_read = stream.read);
  }
  return stream.read - before;
}

Result<std::size_t> Engine::Write(Stream& stream, std::span<const iovec> parts) {
  const MutexLock lock(mutex_);
  if (stream.owes_a_byte && Room(stream) > 0) {
    stream.owes_a_byte = false;
    return std::size_t{1};
  }
  PLAIT_RETURN_IF_ERROR(stream.ended);
  std::size_t size = 0;
  for (const iovec& part : parts) size += part.iov_len;
  size = std::min({size, Room(stream), kLargestPiece});
  if (size == 0) return size;
  Bytes bytes(size);
  for (std::size_t filled = 0; const iovec& part : parts) {
    const std::size_t taken = std::min(part.iov_len, size - filled);
    if (taken > 0) std::memcpy(&bytes.data[filled], part.iov_base, taken);
    filled += taken;
  }
  Send(stream, Kind::kData, std::exchange(stream.written, stream.written + size), std::move(bytes));
  Ask(stream);
  stream.owes_a_byte = true;
  return size - 1;
}

bool Engine::Arm(Stream& stream, bool writable) {
  const MutexLock lock(mutex_);
  stream.doorbell.Clear();
  stream.armed = true;
  stream.wants_room = writable;
  Tend(stream);
  return stream.armed;
}

// How many bytes are not known to have arrived.
std::size_t Engine::Ask(Stream& stream) {
  if (!stream.ended.ok()) return 0;
  if (stream.asked < stream.written) Send(stream, Kind::kQuestion, stream.asked = stream.written);
  return stream.written - stream.arrived_there;
}

std::size_t Engine::Unconfirmed(Stream& stream) {
  const MutexLock lock(mutex_);
  return Ask(stream);
}

}  // namespace plait::ucx
