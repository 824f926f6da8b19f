// Devices with memory of their own, which the host cannot read and whose work ends later.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "plait/dtype.h"
#include "plait/future.h"
#include "plait/tensor.h"

namespace plait {

// What an accelerator can be told to do. Memory is its own, unless a command says otherwise.
namespace command {

// Either side may be pinned host memory instead. The two must not overlap.
struct Copy {
  std::byte* to;
  const std::byte* from;
  std::size_t bytes;
};

// out[i] = (operands[0][i] op operands[1][i] op ...) / divisor, with the bits that the host gets.
// `out` may be one of the operands. The divisor travels with the command, and so is never late.
struct Reduce {
  static constexpr std::size_t kMostOperands = 256;

  DType dtype;
  ReduceOp op;
  int divisor;
  std::vector<const std::byte*> operands;
  std::byte* out;
  std::size_t count;
};

// Between a half type and float32, or between an integer type and 64 bits.
struct Convert {
  DType narrow;
  bool widens;
  std::byte* to;
  const std::byte* from;
  std::size_t count;
};

// Between a tensor with any strides and alignment, and row-major memory.
struct Repack {
  Tensor strided;
  bool packs;
  std::byte* packed;
};

// Work of the caller's own, which `enqueue` puts on the given stream: for CUDA, a cudaStream_t.
struct Launch {
  std::function<Status(void* stream)> enqueue;
};

}  // namespace command

using Command = std::variant<command::Copy, command::Reduce, command::Convert, command::Repack,
                             command::Launch>;

// Commands that run in order and end together.
struct Batch {
  std::vector<Command> commands;
  // What owns the memory that they use. It is let go once they have all ended, and before their
  // future is ready.
  std::vector<std::shared_ptr<void>> kept;
};

// Thread-safe. It must outlive its memory, and every call and worker that uses it. No method waits
// for the device, and callbacks on its futures must not either.
class Accelerator {
 public:
  // Each runs its batches in order, side by side with the others.
  enum class Stream : std::uint8_t { kCompute, kUpload, kDownload };
  static constexpr int kStreams = 3;

  virtual ~Accelerator() = default;

  // For messages: "GPU 0".
  virtual std::string name() const = 0;
  // Its number among the GPUs that CUDA shows this process, or -1 if it is something else.
  virtual int cuda_index() const = 0;

  // Uninitialised, aligned to 256 bytes, and usable by every batch that is run afterwards.
  virtual Result<std::shared_ptr<void>> Allocate(std::size_t bytes) = 0;
  // Host memory that its copies can use. Plait asks for pieces of at most 1 MiB.
  virtual Result<std::shared_ptr<void>> AllocatePinned(std::size_t bytes) = 0;

  // The future is ready when none of the commands uses memory any more, even if one has failed.
  virtual Future<> Run(Stream stream, Batch batch) = 0;
  // Ready when all that is now on a stream of somebody else's has ended. Null is the default one.
  virtual Future<> After(void* stream) = 0;

  // A tensor in new memory of its own.
  Result<Tensor> Empty(DType dtype, const Dims& shape);
};

// How many GPUs CUDA shows this process, or why there are none. Plait's CUDA library is loaded by
// the first of these calls.
Result<int> CountGpus();
// It lasts as long as the process. Until it is first used it takes none of the GPU's memory.
Result<Accelerator*> OpenGpu(int index);
// For a framework that caches GPU memory. When an allocation fails, `release` is called, on any
// thread, and the allocation is tried again. It replaces the one before, and may be null.
void OnGpuShortage(void (*release)());

// Copies between two row-major tensors of one size in bytes, wherever each is, after what is on
// their streams. Host memory goes through pinned pieces. Memory without an owner must stay valid
// until the future is ready.
Future<> CopyAsync(const Tensor& from, const Tensor& to);

}  // namespace plait
