#include "device/test_device.h"

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <cstring>

#include "base/try.h"
#include "tensor/commands.h"
#include "tensor/reduce.h"
#include "tensor/strided.h"

namespace plait {
namespace {

constexpr std::size_t kPage = 4096;

template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

// The same command, with each range of memory replaced.
Command Translated(Command given,
                   const std::function<std::byte*(const std::byte*, std::size_t)>& to) {
  const auto copy = [&](command::Copy& it) {
    it = {to(it.to, it.bytes), to(it.from, it.bytes), it.bytes};
  };
  const auto reduce = [&](command::Reduce& it) {
    for (const std::byte*& operand : it.operands)
      operand = to(operand, it.count * SizeOf(it.dtype));
    it.out = to(it.out, it.count * SizeOf(it.dtype));
  };
  const auto convert = [&](command::Convert& it) {
    const std::size_t narrow = it.count * SizeOf(it.narrow);
    const std::size_t wide = it.count * SizeOf(Widened(it.narrow));
    it.to = to(it.to, it.widens ? wide : narrow);
    it.from = to(it.from, it.widens ? narrow : wide);
  };
  const auto repack = [&](command::Repack& it) {
    const Tensor tensor = it.strided;
    std::int64_t before = 0;
    auto after =
        static_cast<std::int64_t>(tensor.contiguous() ? tensor.bytes() : SizeOf(tensor.dtype()));
    for (std::size_t axis = 0; axis < tensor.byte_strides().size(); ++axis) {
      const std::int64_t reach = tensor.byte_strides()[axis] * (tensor.shape()[axis] - 1);
      reach < 0 ? before -= reach : after += reach;
    }
    it.strided = Tensor(to(tensor.data() - before, before + after) + before, tensor.dtype(),
                        tensor.shape(), tensor.byte_strides());
    it.packed = to(it.packed, tensor.bytes());
  };
  std::visit(Overloaded{copy, reduce, convert, repack, [](command::Launch& /*none*/) {}}, given);
  return given;
}

}  // namespace

void TestDevice::ComputeOnHost(const Command& command) {
  const auto copy = [](const command::Copy& it) { std::copy_n(it.from, it.bytes, it.to); };
  const auto reduce = [](const command::Reduce& it) {
    Reduce({it.dtype, it.op, it.divisor}, it.operands, it.out, it.count);
  };
  const auto convert = [](const command::Convert& it) {
    (it.widens ? Widen : Narrow)(it.narrow, it.from, it.to, it.count);
  };
  const auto repack = [](const command::Repack& it) {
    it.packs ? Pack(it.strided, it.packed) : Unpack(it.packed, it.strided);
  };
  std::visit(Overloaded{copy, reduce, convert, repack, [](const command::Launch& /*none*/) {}},
             command);
}

TestDevice::TestDevice(Engine engine) : engine_(engine) {
  for (Queue*& queue : own_) queue = NewQueue();
  thread_ = std::thread([this] { Serve(); });
}

TestDevice::~TestDevice() {
  if (const std::lock_guard lock(mutex_); !std::exchange(stopping_, true)) changed_.notify_all();
  thread_.join();
}

Result<std::shared_ptr<void>> TestDevice::Map(std::size_t bytes, bool pinned) {
  const std::lock_guard lock(mutex_);
  if (!pinned && bytes > capacity_ - std::min(capacity_, device_bytes_)) {
    return Status(Code::kResourceExhausted,
                  fmt::format("{} is out of memory: {} bytes are wanted", name(), bytes));
  }
  // The first half is what everybody sees of device memory, and the second has its contents.
  const std::size_t half = (bytes / kPage + 1) * kPage;
  auto* first = static_cast<std::byte*>(
      mmap(nullptr, 2 * half, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(first + half, half, PROT_READ | PROT_WRITE);
  std::memset(first + half, 0xa5, bytes);
  std::byte* seen = pinned ? first + half : first;
  regions_[seen] = {bytes, first + half, ++last_serial_, pinned};
  (pinned ? pinned_bytes_ : device_bytes_) += bytes;
  most_pinned_bytes_ = std::max(most_pinned_bytes_, pinned_bytes_);
  return std::shared_ptr<void>(seen, [=, this](void* /*seen*/) {
    const std::lock_guard freeing(mutex_);
    regions_.erase(seen);
    (pinned ? pinned_bytes_ : device_bytes_) -= bytes;
    munmap(first, 2 * half);
  });
}

Result<std::shared_ptr<void>> TestDevice::Allocate(std::size_t bytes) { return Map(bytes, false); }

Result<std::shared_ptr<void>> TestDevice::AllocatePinned(std::size_t bytes) {
  return Map(bytes, true);
}

Result<std::shared_ptr<void>> TestDevice::AllocateOn(Queue* queue, std::size_t bytes) {
  PLAIT_TRY(std::shared_ptr<void> memory, Allocate(bytes));
  const auto set_usable = [this, data = static_cast<const std::byte*>(memory.get())](bool usable) {
    const std::lock_guard lock(mutex_);
    regions_.at(data).usable = usable;
  };
  set_usable(false);
  Enqueue(queue, [set_usable, memory] { set_usable(true); });
  return memory;
}

const TestDevice::Regions::value_type* TestDevice::Find(const std::byte* data,
                                                        std::size_t bytes) const {
  auto region = regions_.upper_bound(data);
  if (region == regions_.begin()) return nullptr;
  --region;
  return data + bytes <= region->first + region->second.bytes ? &*region : nullptr;
}

std::byte* TestDevice::Reach(const std::byte* data, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto* region = Find(data, bytes);
  if (region != nullptr && region->second.usable)
    return region->second.reachable + (data - region->first);
  if (bytes > 0)
    ADD_FAILURE() << "a stream uses memory that is freed, not yet allocated, or not pinned";
  return nullptr;
}

TestDevice::Queue* TestDevice::NewQueue() {
  const std::lock_guard lock(mutex_);
  return &queues_.emplace_back();
}

void TestDevice::Enqueue(Queue* queue, std::function<void()> run, std::function<bool()> may_begin) {
  const std::lock_guard lock(mutex_);
  (queue != nullptr ? *queue : queues_.front())
      .works.push_back({std::move(may_begin), std::move(run)});
  changed_.notify_all();
}

void TestDevice::Enqueue(Queue* queue, const Command& command) {
  // An address may be freed and come back, so each allocation has a serial number.
  const auto serials = [this](const Command& of) {
    std::vector<std::uint64_t> numbers;
    const std::lock_guard lock(mutex_);
    Translated(of, [&](const std::byte* data, std::size_t bytes) {
      const auto* region = bytes > 0 ? Find(data, bytes) : nullptr;
      if (bytes > 0) numbers.push_back(region != nullptr ? region->second.serial : 0);
      return const_cast<std::byte*>(data);
    });
    return numbers;
  };
  // Without the tensor's owner, which the batch's maker is to keep alive.
  const Command bare = Translated(command, [](const std::byte* data, std::size_t /*bytes*/) {
    return const_cast<std::byte*>(data);
  });
  Enqueue(queue, [=, this, before = serials(bare)] {
    if (!queue->failure.ok()) return;
    if (const std::lock_guard lock(mutex_); fails_after_ && (*fails_after_)-- == 0) {
      const bool copies = std::holds_alternative<command::Copy>(bare);
      queue->failure = {Code::kInternal,
                        fmt::format("a {} failed on {}", copies ? "copy" : "kernel", name())};
      return;
    }
    bool valid = serials(bare) == before;
    if (!valid) {
      ADD_FAILURE() << "memory was freed while a stream still needed it";
      return;
    }
    const Command reachable = Translated(bare, [&](const std::byte* data, std::size_t bytes) {
      std::byte* place = Reach(data, bytes);
      valid &= place != nullptr || bytes == 0;
      return place;
    });
    if (valid) engine_(reachable);
  });
}

Future<> TestDevice::Run(Stream stream, Batch batch) {
  Status status = CheckBatch(batch);
  Queue* own = queue(stream);
  const std::lock_guard lock(batching_);
  for (const Command& command : batch.commands) {
    if (!status.ok()) break;
    const auto* launch = std::get_if<command::Launch>(&command);
    launch != nullptr ? void(status = launch->enqueue(own)) : Enqueue(own, command);
  }
  batch.commands.clear();
  const auto promise = std::make_shared<Promise<>>();
  Future<> future = promise->future();
  Enqueue(own, [own, status, promise, kept = std::move(batch.kept)]() mutable {
    kept.clear();
    const Status failure = std::exchange(own->failure, {});
    promise->Set(status.ok() ? failure : status);
  });
  return future;
}

Future<> TestDevice::After(void* stream) {
  const auto promise = std::make_shared<Promise<>>();
  Future<> future = promise->future();
  Enqueue(static_cast<Queue*>(stream), [promise] { promise->Set({}); });
  return future;
}

void TestDevice::Serve() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    std::vector<Queue*> ready;
    for (Queue& queue : queues_) {
      if (queue.held || queue.works.empty()) continue;
      if (!queue.works[0].may_begin || queue.works[0].may_begin()) ready.push_back(&queue);
    }
    if (ready.empty()) {
      changed_.wait(lock);
      continue;
    }
    std::deque<Queue::Work>& works = ready[random_() % ready.size()]->works;
    std::function<void()> run = std::move(works[0].run);
    works.pop_front();
    const auto delay = std::chrono::microseconds(random_() % 16 == 0 ? 200 : 0);
    lock.unlock();
    std::this_thread::sleep_for(delay);
    std::exchange(run, nullptr)();
    lock.lock();
  }
}

void TestDevice::Hold(Queue* queue, bool held) {
  const std::lock_guard lock(mutex_);
  queue->held = held;
  changed_.notify_all();
}

void TestDevice::HoldOwn(bool held) {
  for (Queue* queue : own_) Hold(queue, held);
}

void TestDevice::AwaitWork(Queue* queue) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !queue->works.empty(); });
}

void TestDevice::FailAfter(std::optional<int> commands) {
  const std::lock_guard lock(mutex_);
  fails_after_ = commands;
}

bool TestDevice::has_failed() {
  const std::lock_guard lock(mutex_);
  return fails_after_.value_or(0) < 0;
}

void TestDevice::set_capacity(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  capacity_ = bytes;
}

std::size_t TestDevice::live_allocations() {
  const std::lock_guard lock(mutex_);
  return regions_.size();
}

std::size_t TestDevice::most_pinned_bytes() {
  const std::lock_guard lock(mutex_);
  return most_pinned_bytes_;
}

}  // namespace plait
