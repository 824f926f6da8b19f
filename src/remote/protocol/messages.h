// What passes between a client and a worker. proto/plait/worker.proto is the same for the wire,
// and says what each means.
#pragma once

#include <variant>

#include "dataflow/step.h"
#include "plait/cluster.h"
#include "rendezvous/peer_pool.h"

namespace plait::eager {

inline constexpr std::uint32_t kVersion = 1;

// What a client may have outstanding on a worker. The worker refuses items at four times as many.
inline constexpr std::size_t kWindowItems = 1 << 16;
inline constexpr std::size_t kWindowBytes = 256 << 20;
// Larger tensors go on links.
inline constexpr std::size_t kLargestInline = 64 << 10;
inline constexpr std::size_t kLargestPeek = 1 << 10;
inline constexpr std::size_t kMostPeeks = 4;  // Outputs of one item.
inline constexpr std::size_t kLongestMessage = 1 << 30;
inline constexpr int kMostDevices = 256;

struct HandleId {
  bool operator==(const HandleId&) const = default;

  std::uint64_t item = 0;
  std::uint32_t output = 0;
};

struct Input {
  HandleId handle;
  Value constant;                                   // Instead of the handle.
  kernels::Access access = kernels::Access::kNone;  // For an argument of a call.
};

struct RunOp {
  std::string op;
  std::vector<Input> inputs;
  Attributes attributes;
  std::uint64_t seed = 0;
};
struct Upload {
  Value value;
};
struct Fetch {
  HandleId handle;
  std::uint64_t most_bytes = 0;
};
struct Release {
  HandleId handle;
};
struct Cancel {
  std::uint64_t item = 0;
};
struct Send {
  HandleId handle;
  std::uint64_t to = 0;
};
struct Receive {
  std::uint64_t from = 0;
};
struct Register {
  std::vector<graph::Partition> partitions;
};
struct RunFunction {
  std::uint64_t function = 0;
  std::vector<Input> arguments;
  std::uint64_t seed = 0;
  bool stateful = false;
  bool record = false;
};
struct Wait {};
struct Report {};
struct View {
  std::uint64_t id = 0;
  std::vector<rendezvous::Endpoint> members;
};
// What stands for an item that could not be decoded.
struct Malformed {
  Status why;
};

struct Item {
  std::uint64_t id = 0;
  int device = 0;
  std::uint32_t outputs = 0;
  bool peek = false;
  std::variant<Release, Cancel, RunOp, Upload, Fetch, Send, Receive, Register, RunFunction, Wait,
               Report, View, Malformed>
      body;
};

// Its op, or its kind.
std::string_view NameOf(const Item& item);

struct Opening {
  std::uint32_t version = kVersion;
  std::uint64_t context = 0;
  std::uint64_t view = 0;
  Duration lease{};
  std::uint64_t client = 0;  // Its incarnation.
};

struct Request {
  std::optional<Opening> opening;
  std::vector<Item> items;
};

struct Welcome {
  std::string task;
  std::string host;
  int pid = 0;
  int devices = 0;
  rendezvous::Endpoint endpoint;
  std::vector<OpSignature> ops;
  int gpus = 0;
  std::string no_gpus;
};

struct Output {
  DType dtype = DType::kBytes;  // That for a dead value.
  int device = 0;
  Dims shape;
  Value value;
};

// What few entries have.
struct Details {
  std::optional<WorkerStats> stats;
  std::vector<dataflow::NodeRecord> records;
  std::uint64_t messages = 0;
  int node = -1;
  int device = -1;
};

struct Entry {
  std::uint64_t id = 0;
  bool pending = false;
  Status error;
  std::vector<Output> outputs;
  std::shared_ptr<Details> details;
};

struct BrokenLink {
  std::uint64_t peer = 0;
  std::string cause;
  bool exhausted = false;  // The worker has run out of something, so the peer is not at fault.
};

struct Reply {
  bool answers = false;  // The oldest request that has had no answer.
  std::optional<Welcome> welcome;
  std::vector<Entry> entries;
  std::vector<Entry> finished;
  std::vector<BrokenLink> broken_links;
  std::size_t window = 0;  // In bytes. 0 stands for kWindowBytes.
};

// A client's verdict on a worker that sends what cannot be.
Status Violation(std::string_view what);
// How an item ends that its client has cancelled.
Status GivenUp();

}  // namespace plait::eager
