#include "plait/accelerator.h"

#include <cstring>

#include "base/mutex.h"
#include "base/try.h"
#include "base/wording.h"
#include "tensor/shape.h"

namespace plait {
namespace {

// One copy between different memories, a few pieces at a time. Each piece that ends starts the
// next, on the thread that has seen it end.
class StagedCopy : public std::enable_shared_from_this<StagedCopy> {
 public:
  StagedCopy(Tensor from, Tensor to) : from_(std::move(from)), to_(std::move(to)) {}

  Future<> Start(std::vector<Future<>> earlier) {
    Future<> future = promise_.future();
    if (earlier.empty()) earlier.push_back(Future<>::Ready({}));
    {
      const MutexLock lock(mutex_);
      unready_ = under_way_ = earlier.size();
    }
    for (const Future<>& wait : earlier) {
      wait.OnReady([self = shared_from_this()](const Status& status) { self->OnEnd(status); });
    }
    return future;
  }

 private:
  static constexpr std::size_t kPiece = 1 << 20;
  static constexpr std::size_t kWindow = 3;

  void OnEnd(const Status& status) {
    MutexLock lock(mutex_);
    if (error_.ok()) error_ = status;
    --under_way_;
    if (unready_ > 0) --unready_;
    if (unready_ > 0) return;
    // A piece may end inside the call that starts it, and must not deepen the stack.
    if (std::exchange(starting_, true)) return;
    while (error_.ok() && next_ < from_.bytes() && under_way_ < kWindow) {
      const std::size_t at = next_;
      const std::size_t bytes = std::min(kPiece, from_.bytes() - at);
      next_ += bytes;
      ++under_way_;
      lock.unlock();
      Fetch(at, bytes);
      lock.lock();
    }
    starting_ = false;
    if (under_way_ > 0) return;
    const Status outcome = error_;
    lock.unlock();
    from_ = to_ = {};
    promise_.Set(outcome);
  }

  void Fetch(std::size_t at, std::size_t bytes) {
    Accelerator* source = from_.accelerator();
    const auto pinned = (source != nullptr ? source : to_.accelerator())->AllocatePinned(bytes);
    if (!pinned.ok()) return OnEnd(pinned.status());
    auto* piece = static_cast<std::byte*>(pinned->get());
    if (source == nullptr) {
      std::memcpy(piece, from_.data() + at, bytes);
      return Deliver(*pinned, at, bytes);
    }
    source->Run(Accelerator::Stream::kDownload, {{command::Copy{piece, from_.data() + at, bytes}}})
        .OnReady([self = shared_from_this(), kept = *pinned, at, bytes](const Status& status) {
          status.ok() ? self->Deliver(kept, at, bytes) : self->OnEnd(status);
        });
  }

  void Deliver(const std::shared_ptr<void>& pinned, std::size_t at, std::size_t bytes) {
    const auto* piece = static_cast<const std::byte*>(pinned.get());
    if (to_.accelerator() == nullptr) {
      std::memcpy(to_.data() + at, piece, bytes);
      return OnEnd({});
    }
    to_.accelerator()
        ->Run(Accelerator::Stream::kUpload,
              {{command::Copy{to_.data() + at, piece, bytes}}, {pinned}})
        .OnReady([self = shared_from_this()](const Status& status) { self->OnEnd(status); });
  }

  Tensor from_;
  Tensor to_;
  Promise<> promise_;
  Mutex mutex_;
  std::size_t unready_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::size_t under_way_ PLAIT_GUARDED_BY(mutex_) = 0;
  std::size_t next_ PLAIT_GUARDED_BY(mutex_) = 0;
  bool starting_ PLAIT_GUARDED_BY(mutex_) = false;
  Status error_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace

Result<Tensor> Accelerator::Empty(DType dtype, const Dims& shape) {
  PLAIT_TRY(const std::size_t count, CountElements(dtype, shape));
  PLAIT_TRY(const std::shared_ptr<void> memory, Allocate(count * SizeOf(dtype)));
  Tensor tensor(memory.get(), dtype, shape, {}, memory);
  tensor.set_accelerator(this);
  return tensor;
}

Future<> CopyAsync(const Tensor& from, const Tensor& to) {
  for (const Tensor* tensor : {&from, &to}) {
    if (!tensor->status().ok()) return Future<>::Ready(tensor->status());
    if (!tensor->contiguous()) return Future<>::Ready(Invalid("a copy takes row-major tensors"));
  }
  if (to.read_only()) return Future<>::Ready(Invalid("the copy's destination is read-only"));
  if (from.bytes() != to.bytes()) {
    return Future<>::Ready(
        Invalid("cannot copy {} bytes to a tensor of {}", from.bytes(), to.bytes()));
  }
  std::vector<Future<>> earlier;
  for (const Tensor* tensor : {&from, &to}) {
    if (tensor->stream()) earlier.push_back(tensor->accelerator()->After(*tensor->stream()));
  }
  if (from.accelerator() != nullptr || to.accelerator() != nullptr) {
    return std::make_shared<StagedCopy>(from, to)->Start(std::move(earlier));
  }
  if (from.bytes() > 0) std::memmove(to.data(), from.data(), from.bytes());
  return Future<>::Ready({});
}

}  // namespace plait
