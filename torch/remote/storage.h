// What is behind the storage of a remote tensor.
//
// A handle never changes. An op that writes to a storage gives a new handle, which takes the place
// of the old. So every view sees the write, or the error that came instead of it.
#pragma once

#include <ATen/core/Tensor.h>

#include "../provider/format.h"
#include "places.h"

namespace plait::remote {

using aten::Layout;

// The bytes of a storage between two writes. If the storage has grown, there are too few.
struct Contents {
  Handle handle;
  // Copies for partitioned modules that use a weight on several workers. The GIL guards them.
  std::vector<std::pair<PlacePtr, Handle>> replicas;
};

// As with any tensor, no thread may use it while another writes to it.
struct Remote {
  // Null if the tensor is not remote.
  static Remote* Of(const at::Tensor& tensor);
  static Remote& Checked(const at::Tensor& tensor);  // Throws instead.

  void Hold(Handle handle);
  // Its bytes at `target`, which they go to straight from where they are. It must have contents.
  Handle At(const PlacePtr& target, Site site) const;
  // Takes bytes that may be elsewhere.
  void HoldFrom(const PlacePtr& source, Handle handle, Site site);
  // Throws if it is `unloaded`.
  void PrepareRead();
  // If it `recovers`, and its latest write is known to have failed, it takes what it had before.
  void Recover();

  PlacePtr place;
  std::shared_ptr<Contents> contents;  // Null until it is first written.
  std::uint64_t age = 0;               // Higher if that was later.
  bool anchored = false;               // It is a weight, which ops come to.
  bool unloaded = false;               // It came from the meta device, and has had no values since.
  // It is a small buffer, which a forward pass may write, and which must outlast one that fails.
  bool recovers = false;
  std::vector<std::shared_ptr<Contents>> earlier;  // Then these, from the last known to be good.
};

// Nothing reaches the worker until the tensor is written.
at::Tensor MakeTensor(PlacePtr place, const Layout& layout);
at::Tensor MakeTensor(PlacePtr place, const Layout& layout, Handle handle);
inline Layout Flat(std::size_t bytes) {
  return {.sizes = {static_cast<std::int64_t>(bytes)}, .strides = {1}};
}

c10::Allocator* StorageAllocator();
void ResizeStorage(const c10::Storage& storage, std::size_t bytes);
// Changes how the tensor views its storage, which grows if it must.
void Reshape(const at::Tensor& tensor, const Layout& layout);

// Whether that is known by now.
inline bool Failed(const Handle& handle) { return handle.ready() && !handle.Ready().Wait().ok(); }

// Whether the tensor has each byte of its storage exactly once.
bool Fills(const at::Tensor& tensor);

}  // namespace plait::remote
