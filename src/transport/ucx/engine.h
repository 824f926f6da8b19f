// A process's one UCX worker, and the byte streams that share it.
//
// It takes a bounded amount from a writer, and delivers that whether or not either side is calling.
// Whoever calls makes the progress, and a thread of its own does so meanwhile. Unlike the system's,
// its buffers end with the process, so the last byte of a write counts only once all have arrived.
// So a side that closes first says how many have: its peer's question may still be on its way.
//
// Bytes travel as active messages, which UCX sends eagerly or by RDMA as it sees fit. They may
// overtake each other, so each says where in its stream it belongs.
#pragma once

#include <map>
#include <thread>
#include <vector>

#include "base/clock.h"
#include "base/fd.h"
#include "base/mutex.h"
#include "transport/ucx/library.h"
#include "transport/ucx/link.h"

namespace plait::ucx {

struct Bytes {
  explicit Bytes(std::size_t count)
      : data(std::make_unique_for_overwrite<std::byte[]>(count)), size(count) {}

  std::unique_ptr<std::byte[]> data;
  std::size_t size;
};

// One for each other worker, kept while that lives: UCX pairs endpoints by the order in which they
// are made, so closing one might end a stream that the peer has on another.
struct Peer {
  ucp_ep_h endpoint = nullptr;
  Status failure;
};

// The engine's mutex guards all but the first two. Counts are of bytes since the start.
struct Stream {
  std::unique_ptr<Socket> control;
  Doorbell doorbell;
  std::string unsent_greeting;
  std::string greeting;  // The peer's, as far as it has come.
  std::uint64_t number_there = 0;
  std::shared_ptr<Peer> peer;
  Status ended;
  bool armed = false;  // Until it has rung, since one thread may read while another sleeps.
  bool wants_room = false;
  bool owes_a_byte = false;
  TimePoint linger_until = kNever;  // Set once it has been closed.
  bool owes_a_farewell = false;
  bool owes_a_goodbye = false;
  bool awaits_a_farewell = false;

  std::uint64_t written = 0;
  std::uint64_t read_there = 0;
  std::uint64_t arrived_there = 0;
  std::uint64_t asked = 0;  // About how many, whether they have arrived.

  std::map<std::uint64_t, Bytes> pieces;  // By where they begin.
  std::uint64_t read = 0;
  std::uint64_t arrived = 0;  // With no gap before.
  std::uint64_t told_read = 0;
  std::uint64_t question = 0;  // The peer waits to hear that so many have arrived.
};

// Thread-safe.
class Engine {
 public:
  // One that is `local` keeps to loopback. It ends with the last of those who share it.
  static Result<std::shared_ptr<Engine>> Share(bool local, PortRange ports);
  Engine(const Library& ucx, Doorbell doorbell) : ucx_(ucx), doorbell_(std::move(doorbell)) {}
  ~Engine();

  Result<Stream*> Open(std::unique_ptr<Socket> control);
  // What has been written still gets a moment to arrive, for which the destructor waits.
  void Close(Stream& stream);

  // As those of ByteStream. After Arm the stream's doorbell rings when there is news.
  Result<std::size_t> Read(Stream& stream, std::span<const iovec> parts);
  Result<std::size_t> Write(Stream& stream, std::span<const iovec> parts);
  bool Arm(Stream& stream, bool writable);
  std::size_t Unconfirmed(Stream& stream);

 private:
  // NOLINTNEXTLINE(performance-enum-size): an envelope must have no padding.
  enum class Kind : std::uint64_t { kData, kRead, kQuestion, kArrived, kGoodbye, kFarewell };
  struct Envelope {
    std::uint64_t stream;  // The receiver's number for it.
    Kind kind;
    std::uint64_t count;  // For data, of the bytes before.
  };
  struct Parcel {
    Engine& engine;
    Envelope envelope;
    Bytes bytes;
  };

  Status Start(bool local, PortRange ports);
  Status Failure(const char* what, ucs_status_t status) const;
  void Serve();

  bool Progress() PLAIT_REQUIRES(mutex_);
  void Tend(Stream& stream) PLAIT_REQUIRES(mutex_);
  Status Greet(Stream& stream) PLAIT_REQUIRES(mutex_);
  Result<std::shared_ptr<Peer>> Connect(const std::string& address) PLAIT_REQUIRES(mutex_);
  void Disconnect(Peer& peer) PLAIT_REQUIRES(mutex_);
  void Send(Stream& stream, Kind kind, std::uint64_t count, Bytes bytes = Bytes(0))
      PLAIT_REQUIRES(mutex_);
  std::size_t Ask(Stream& stream) PLAIT_REQUIRES(mutex_);
  ucs_status_t Receive(const Envelope& envelope, void* data, std::size_t size, bool announced)
      PLAIT_REQUIRES(mutex_);
  void Deliver(const Envelope& envelope, Bytes bytes) PLAIT_REQUIRES(mutex_);

  const Library& ucx_;
  const Doorbell doorbell_;
  std::thread thread_;
  std::string address_;
  int events_ = -1;

  Mutex mutex_;  // Held for every call of UCX.
  ucp_context_h context_ = nullptr;
  ucp_worker_h worker_ = nullptr;
  std::map<std::uint64_t, Stream> streams_ PLAIT_GUARDED_BY(mutex_);
  std::map<std::string, std::shared_ptr<Peer>> peers_ PLAIT_GUARDED_BY(mutex_);  // By address.
  bool stopping_ PLAIT_GUARDED_BY(mutex_) = false;
};

}  // namespace plait::ucx
