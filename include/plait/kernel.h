// Adding ops to a worker.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <typeinfo>
#include <vector>

#include "plait/accelerator.h"
#include "plait/attributes.h"
#include "plait/cancellation.h"
#include "plait/future.h"
#include "plait/tensor.h"

namespace plait {

// What is known of a value before it exists.
struct Spec {
  DType dtype = DType::kFloat32;
  std::optional<Dims> shape;
  bool variable = false;

  std::string ToString() const;  // "float32 (2, 3)"
  bool operator==(const Spec&) const = default;
};

// One run of a kernel. It and its tensors are valid until the kernel has ended, and one thread at a
// time may use it.
class KernelContext {
 public:
  virtual int inputs() const = 0;
  // Row-major. Others may hold it too, so it must not be written.
  virtual const Tensor& input(int index) const = 0;
  virtual const Attributes& attributes() const = 0;
  virtual std::string_view device() const = 0;
  // Where the inputs are and the outputs go, or null on a CPU.
  virtual Accelerator* accelerator() const = 0;
  // Differs from run to run, and repeats after Cluster::Seed.
  virtual std::uint64_t seed() const = 0;
  // Cancelled when nobody wants the result any more. Its callbacks must not block.
  virtual CancellationScope cancellation() const = 0;

  // A kernel that succeeds must have set each output with one of these.

  // Uninitialised. It fails above the worker's memory limit.
  virtual Result<const Tensor*> Allocate(int output, DType dtype, const Dims& shape) = 0;
  // Makes an input the output, without a copy.
  virtual Status Forward(int output, int input) = 0;
  // Takes over memory that the kernel got elsewhere. The tensor must be row-major, have an owner,
  // and be used by nobody else. It fails above the worker's memory limit.
  virtual Status Adopt(int output, Tensor tensor) = 0;

  // Whether nobody else holds this input, so that it may be written after all, and forwarded.
  virtual bool Owns(int input) const = 0;
  // Fails if so many more bytes would pass the worker's memory limit.
  virtual Status CheckRoom(std::size_t bytes) const = 0;

  // What the kernels of one call of a function share on this device under that name. `make` gives
  // a Result<std::shared_ptr<T>>, and runs if there is none yet. The call lets go of it before it
  // ends, well or not, on a thread that must not be held up. Outside a function, an op is a call of
  // its own. It fails if the name has been used with another type.
  template <typename T, typename Make>
  Result<std::shared_ptr<T>> StepResource(std::string_view name, Make make) {
    const Result<std::shared_ptr<void>> found =
        FindStepResource(name, typeid(T), [&]() -> Result<std::shared_ptr<void>> {
          Result<std::shared_ptr<T>> made = make();
          if (!made.ok()) return made.status();
          return std::shared_ptr<void>(*std::move(made));
        });
    if (!found.ok()) return found.status();
    return std::static_pointer_cast<T>(*found);
  }

 protected:
  ~KernelContext() = default;

  virtual Result<std::shared_ptr<void>> FindStepResource(
      std::string_view /*name*/, const std::type_info& /*type*/,
      const std::function<Result<std::shared_ptr<void>>()>& /*make*/) {
    return Status(Code::kFailedPrecondition, "this context belongs to no step");
  }
};

// The element type of an output, in a form that a client can apply without the op's code.
struct OutputType {
  static OutputType LikeInput(int input) { return {input, DType::kBytes}; }
  static OutputType Always(DType dtype) { return {-1, dtype}; }
  static OutputType FromAttribute() { return {-1, DType::kBytes}; }  // The one named "dtype".

  int input;
  DType dtype;
};

// What a client must know of an op to issue it.
struct OpSignature {
  std::string name;
  int least_inputs = 1;
  int most_inputs = 1;
  std::vector<OutputType> outputs = {OutputType::LikeInput(0)};
  // The names that it takes. Any other is refused.
  std::vector<std::string> attributes;
  // It has effects, so it runs in program order with its like, and even if its outputs are unused.
  bool stateful = false;
};

// An op has at most one of the two kernels for a CPU, and may have one for a GPU. Each is called on
// its device's thread, possibly on several devices at once. An exception fails the op.
struct OpDefinition {
  OpSignature signature;
  std::function<Status(KernelContext&)> compute;
  // Returns at once, and ends when the future does. Meanwhile the device runs other ops.
  std::function<Future<>(KernelContext&)> start;
  // Like `start`. It gives the future of the last batch that it runs on the context's accelerator.
  std::function<Future<>(KernelContext&)> start_on_gpu;
};

}  // namespace plait

// Defines the entry point of a shared library that `plait worker --plugin` can load:
//
//   PLAIT_PLUGIN(ops) { ops.push_back({.signature = {.name = "mine"}, .compute = Mine}); }
//
// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a parameter.
#define PLAIT_PLUGIN(ops)                                            \
  extern "C" __attribute__((visibility("default"))) void PlaitOpsV1( \
      std::vector<::plait::OpDefinition>& ops)
// NOLINTEND(bugprone-macro-parentheses)
