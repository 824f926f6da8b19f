#include "collective/call.h"

#include <fmt/format.h>

#include "base/hash.h"
#include "base/wording.h"

namespace plait {
namespace {

constexpr std::array<std::string_view, 7> kAlgorithmNames = {
    "auto", "ring", "direct", "one_shot", "recursive_doubling", "tree", "hierarchical"};

constexpr std::array<std::string_view, 3> kCompressionNames = {"none", "bfloat16", "int8"};

// The side with a part for each rank, for the calls in which all ranks know all its sizes.
const Side* SharedParts(const Call& call) {
  if (call.kind == Collective::kAllGather) return &call.output;
  return call.kind == Collective::kReduceScatter ? &call.input : nullptr;
}

std::string DescribeParts(const Side& side) {
  if (side.even()) return fmt::format("{} parts of {}", side.parts, side.CountOf(0));
  return fmt::format("parts of [{}]", fmt::join(side.Counts(), ", "));
}

std::string DescribeData(const Call& call, const Tensor& tensor) {
  const bool opaque = tensor.dtype() == DType::kBytes && tensor.type_name() != "bytes";
  const std::string type = fmt::format("{}{}", opaque ? "bytes of " : "", tensor.type_name());
  if (call.kind == Collective::kAllToAll) {
    return fmt::format("{}, sending {} and expecting {}", type, DescribeParts(call.input),
                       DescribeParts(call.output));
  }
  const Side& parts = call.input.parts > call.output.parts ? call.input : call.output;
  if (parts.parts > 1) return fmt::format("{} {}", DescribeParts(parts), type);
  return fmt::format("{} {}", tensor.count(), type);
}

// Parts without elements may still have different numbers of rows.
bool ComparesShape(const Call& call) {
  if (call.same_shapes) return true;
  const Side* parts = SharedParts(call);
  return !call.options->key.empty() && !Pairwise(call.kind) &&
         (parts == nullptr || (parts->even() && parts->CountOf(0) > 0));
}

}  // namespace

std::string_view Name(Algorithm algorithm) { return NameOf(algorithm, kAlgorithmNames); }

Result<Algorithm> ParseAlgorithm(std::string_view name) {
  return Choose<Algorithm>("the algorithm", name, kAlgorithmNames);
}

std::string_view Name(Compression compression) { return NameOf(compression, kCompressionNames); }

Result<Compression> ParseCompression(std::string_view name) {
  return Choose<Compression>("the compression", name, kCompressionNames);
}

std::string_view Name(Collective kind) {
  constexpr std::array<std::string_view, 13> kNames = {
      "an invalid call", "barrier", "all_reduce", "broadcast",  "all_gather", "reduce",
      "reduce_scatter",  "gather",  "scatter",    "all_to_all", "send",       "recv",
      "a skipped call"};
  return NameOf(kind, kNames);
}

std::vector<std::size_t> Side::Counts() const {
  std::vector<std::size_t> all(parts);
  for (std::size_t part = 0; part < parts; ++part) all[part] = CountOf(part);
  return all;
}

bool Side::even() const {
  for (std::size_t part = 1; part < parts && (listed || !counts.empty()); ++part) {
    if (CountOf(part) != CountOf(0)) return false;
  }
  return true;
}

Flow FlowWith(const Call& call, int rank, int peer) {
  if (call.kind == Collective::kAllToAll)
    return {call.input.CountOf(peer), call.output.CountOf(peer)};
  const bool gathers = call.kind == Collective::kGather;
  const Side& whole = gathers ? call.input : call.output;
  const Side& parts = gathers ? call.output : call.input;
  const std::uint64_t own = peer == call.root ? whole.CountOf(0) : 0;
  const std::uint64_t theirs = rank == call.root ? parts.CountOf(peer) : 0;
  return gathers ? Flow{own, theirs} : Flow{theirs, own};
}

Signature Sign(const Call& call, int rank, int size) {
  const CallOptions& options = *call.options;
  Signature signature = {
      .root = call.root, .kind = call.kind, .op = call.op, .algorithm = options.algorithm};
  Hash detail;
  if (Subdivided(options)) {
    signature.algorithm = Algorithm::kRing;
    detail.Add(options.subdivision_offsets.empty() ? options.subdivisions : 0);
    detail.AddAll(options.subdivision_offsets);
  }
  if (Compressed(options)) detail.AddAll(Name(options.compress));
  if (const Tensor* tensor = call.subject()) {
    signature.dtype = tensor->dtype();
    if (tensor->dtype() == DType::kBytes) detail.AddAll(tensor->type_name());
    if (ComparesShape(call)) detail.AddAll(tensor->shape());
    if (Pairwise(call.kind)) {
      for (int peer = 0; peer < size; ++peer) {
        const Flow flow = FlowWith(call, rank, peer);
        signature.count += Hash().Add(rank).Add(peer).Add(flow.sent).value();
        signature.count -= Hash().Add(peer).Add(rank).Add(flow.expected).value();
      }
    } else if (const Side* parts = SharedParts(call)) {
      for (int part = 0; part < size; ++part) signature.count += parts->CountOf(part);
      if (!parts->even()) detail.Add(HashOfParts({.input = *parts}));
    } else {
      signature.count = tensor->count();
    }
  }
  signature.detail = detail.value();
  return signature;
}

std::uint64_t HashOfParts(const Call& call) {
  Hash hash;
  for (const Side* side : {&call.input, &call.output}) {
    for (std::size_t part = 0; part < side->parts; ++part) hash.Add(side->CountOf(part));
  }
  return hash.value();
}

std::string Describe(const Call& call) {
  const CallOptions& options = *call.options;
  if (call.kind == Collective::kAllReduce && call.root == kPollRoot) return "grow";
  std::string text(Name(call.kind));
  if (const Tensor* tensor = call.subject()) {
    text += " of " + DescribeData(call, *tensor);
    if (ComparesShape(call)) text += fmt::format(" in shape {}", tensor->shape().ToString());
  }
  if (Reduces(call.kind)) text += fmt::format(" with {}", Name(call.op));
  if (HasRoot(call.kind)) {
    const bool spreads = call.kind == Collective::kBroadcast || call.kind == Collective::kScatter;
    text += fmt::format(" {} root {}", spreads ? "from" : "to", call.root);
  }
  if (options.algorithm != Algorithm::kAuto) {
    text += fmt::format(", algorithm {}", Name(options.algorithm));
  }
  if (Compressed(options)) text += fmt::format(", compressed to {}", Name(options.compress));
  if (!options.subdivision_offsets.empty()) {
    text += fmt::format(", subdivision offsets {}", fmt::join(options.subdivision_offsets, " "));
  } else if (options.subdivisions != 0) {
    text += fmt::format(", {} subdivisions", options.subdivisions);
  }
  return text;
}

}  // namespace plait
