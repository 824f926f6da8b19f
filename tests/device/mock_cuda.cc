// The part of CUDA's runtime that Plait uses, made of a test device, with the kernels' threads run
// in a loop. Linked in its place, it lets the whole suite run through src/cuda without a GPU. It
// follows CUDA's documentation, and so shows mistakes in Plait's logic, not in what Plait assumes.

#include <atomic>
#include <cstdlib>
#include <cstring>

#include "cuda/kernels.h"
#include "cuda/launch.h"
#include "cuda/runtime.h"
#include "device/test_device.h"

namespace plait {
namespace {

using Queue = TestDevice::Queue;
using Flag = std::shared_ptr<std::atomic<bool>>;

void RunThreads(const Command& command) {
  const auto run = [](const auto& kernel, std::size_t threads) {
    while (threads-- > 0) kernel(threads);
  };
  if (const auto* reduce = std::get_if<command::Reduce>(&command))
    return cuda::Choose(*reduce, run);
  if (const auto* convert = std::get_if<command::Convert>(&command))
    return cuda::Choose(*convert, run);
  if (const auto* repack = std::get_if<command::Repack>(&command))
    return cuda::Choose(*repack, run);
  TestDevice::ComputeOnHost(command);
}

struct Mock {
  Mock() { device.set_capacity(std::size_t{1} << 30); }

  TestDevice device{RunThreads};
  std::atomic<bool> loaded{false};
  const bool has_pools = std::getenv("MOCK_CUDA_WITHOUT_POOLS") == nullptr;
  std::mutex mutex;  // Guards `memory`.
  std::map<void*, std::shared_ptr<void>> memory;
};

Mock& TheMock() {
  static auto* const mock = new Mock;
  return *mock;
}

thread_local CUcontext current = nullptr;

CUresult GetCurrent(CUcontext* context) {
  *context = current;
  return CUDA_SUCCESS;
}

CUresult SetCurrent(CUcontext context) {
  current = context;
  return CUDA_SUCCESS;
}

Queue* QueueOf(cudaStream_t stream) { return reinterpret_cast<Queue*>(stream); }
Flag& FlagOf(cudaEvent_t event) { return *reinterpret_cast<Flag*>(event); }

// Whatever makes or enqueues something needs the GPU to be the thread's.
template <typename Act>
cudaError_t OnCurrent(Act act) {
  if (current == nullptr) return cudaErrorDeviceUninitialized;
  act(TheMock().device);
  return cudaSuccess;
}

cudaError_t Keep(void** data, const Result<std::shared_ptr<void>>& memory) {
  if (current == nullptr) return cudaErrorDeviceUninitialized;
  if (!memory.ok()) return cudaErrorMemoryAllocation;
  const std::lock_guard lock(TheMock().mutex);
  TheMock().memory[*data = memory->get()] = *memory;
  return cudaSuccess;
}

cudaError_t Enqueue(const Command& command, cudaStream_t stream) {
  return OnCurrent([&](TestDevice& device) { device.Enqueue(QueueOf(stream), command); });
}

// Loading it now might deadlock a real GPU.
cudaError_t EnqueueKernel(const Command& command, cudaStream_t stream) {
  return TheMock().loaded ? Enqueue(command, stream) : cudaErrorInvalidDeviceFunction;
}

}  // namespace

cudaError_t cuda::LoadKernels() {
  return OnCurrent([](TestDevice& /*device*/) { TheMock().loaded = true; });
}

cudaError_t cuda::Launch(const command::Reduce& reduce, cudaStream_t stream) {
  return EnqueueKernel(reduce, stream);
}
cudaError_t cuda::Launch(const command::Convert& convert, cudaStream_t stream) {
  return EnqueueKernel(convert, stream);
}
cudaError_t cuda::Launch(const command::Repack& repack, cudaStream_t stream) {
  return EnqueueKernel(repack, stream);
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** found, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*how*/) {
  *found = std::strcmp(name, "cuCtxGetCurrent") == 0 ? reinterpret_cast<void*>(GetCurrent)
                                                     : reinterpret_cast<void*>(SetCurrent);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "an error of the mock"; }
const char* cudaGetErrorName(cudaError_t /*error*/) { return "mock"; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int /*device*/) {
  current = reinterpret_cast<CUcontext>(&TheMock());
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return OnCurrent([&](TestDevice& /*device*/) { *least = *greatest = 0; });
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return OnCurrent([&](TestDevice& /*device*/) { *free = *total = 0; });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return OnCurrent(
      [&](TestDevice& device) { *stream = reinterpret_cast<cudaStream_t>(device.NewQueue()); });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  // The mock's own thread frees nothing, and so never comes here.
  return OnCurrent(
      [&](TestDevice& device) { device.After(QueueOf(stream)).WaitFor(Duration::max()); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return OnCurrent(
      [&](TestDevice& /*device*/) { *event = reinterpret_cast<cudaEvent_t>(new Flag); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return OnCurrent([&](TestDevice& device) {
    FlagOf(event) = std::make_shared<std::atomic<bool>>(false);
    device.Enqueue(QueueOf(stream), [reached = FlagOf(event)] { *reached = true; });
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return *FlagOf(event) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return OnCurrent([&](TestDevice& device) {
    device.Enqueue(QueueOf(stream), [] {}, [reached = FlagOf(event)] { return reached->load(); });
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int /*device*/) {
  *value = static_cast<int>(TheMock().has_pools);
  return which == cudaDevAttrMemoryPoolsSupported ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMalloc(void** data, std::size_t bytes) {
  return Keep(data, TheMock().device.Allocate(bytes));
}

cudaError_t cudaFree(void* data) {
  return OnCurrent([&](TestDevice& /*device*/) {
    const std::lock_guard lock(TheMock().mutex);
    TheMock().memory.erase(data);
  });
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* /*properties*/) {
  if (!TheMock().has_pools) return cudaErrorNotSupported;
  return OnCurrent([&](TestDevice& device) { *pool = reinterpret_cast<cudaMemPool_t>(&device); });
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr /*which*/,
                                    void* /*value*/) {
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** data, std::size_t bytes, cudaMemPool_t /*pool*/,
                                    cudaStream_t stream) {
  return Keep(data, TheMock().device.AllocateOn(QueueOf(stream), bytes));
}

cudaError_t cudaHostAlloc(void** data, std::size_t bytes, unsigned /*flags*/) {
  return Keep(data, TheMock().device.AllocatePinned(bytes));
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  return OnCurrent([&](TestDevice& device) {
    const std::lock_guard lock(TheMock().mutex);
    device.Enqueue(QueueOf(stream), [kept = std::move(TheMock().memory.extract(data).mapped())] {});
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return Enqueue(
      command::Copy{static_cast<std::byte*>(to), static_cast<const std::byte*>(from), bytes},
      stream);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace plait
