#include "tensor/value.h"

#include <sys/sysinfo.h>

#include <cstdlib>
#include <fstream>

#include "base/try.h"
#include "base/wording.h"
#include "tensor/huge_pages.h"
#include "tensor/shape.h"
#include "tensor/strided.h"

namespace plait {

Status Ledger::Charge(std::size_t bytes) {
  std::size_t used = bytes_.load(std::memory_order_relaxed);
  do {
    if (bytes > limit_ - used) {
      return {Code::kResourceExhausted,
              fmt::format("cannot allocate {} bytes: the worker's memory limit is {}, and {} are "
                          "in use",
                          bytes, limit_, used)};
    }
  } while (!bytes_.compare_exchange_weak(used, used + bytes, std::memory_order_relaxed));
  return {};
}

std::size_t AvailableMemory() {
  struct sysinfo system = {};
  sysinfo(&system);
  std::size_t bytes = system.totalram * system.mem_unit;
  for (const char* file :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (std::size_t limit = 0; std::ifstream(file) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

Result<Value> Value::Allocate(const std::shared_ptr<Ledger>& ledger, DType dtype, const Dims& shape,
                              Accelerator* accelerator) {
  const Result<std::size_t> count = CountElements(dtype, shape);
  if (!count.ok()) return count.status();
  if (dtype == DType::kBytes) return Invalid("a worker holds only bool and numbers");
  if (accelerator != nullptr) {
    PLAIT_TRY(Tensor tensor, accelerator->Empty(dtype, shape));
    return Adopt(ledger, std::move(tensor));
  }
  const std::size_t bytes = *count * SizeOf(dtype);
  if (ledger) PLAIT_RETURN_IF_ERROR(ledger->Charge(bytes));
  const bool apart = WantsHugePages(bytes);
  const std::size_t alignment = bytes >= 1024 ? 64 : alignof(Block);
  std::size_t room = apart ? 0 : bytes + alignment - alignof(Block);
  void* memory = std::malloc(sizeof(Block) + room);
  void* data = nullptr;
  if (memory != nullptr) {
    data = static_cast<Block*>(memory) + 1;
    data = apart ? AllocateHugePages(bytes) : std::align(alignment, bytes, data, room);
  }
  if (data == nullptr) {
    std::free(memory);
    if (ledger) ledger->Refund(bytes);
    return Status(Code::kResourceExhausted, fmt::format("the system refused {} bytes", bytes));
  }
  return Value(new (memory) Block{.tensor = Tensor(data, dtype, shape), .ledger = ledger});
}

Result<Value> Value::Copy(const std::shared_ptr<Ledger>& ledger, const Tensor& tensor) {
  PLAIT_RETURN_IF_ERROR(tensor.status());
  if (tensor.dtype() == DType::kBytes) {
    return Invalid("a worker holds only bool and numbers, not {}", tensor.type_name());
  }
  Result<Value> copy = Allocate(ledger, tensor.dtype(), tensor.shape());
  if (!copy.ok()) return copy;
  if (tensor.accelerator() == nullptr) {
    Pack(tensor, (*copy)->data());
  } else {
    PLAIT_RETURN_IF_ERROR(CopyAsync(tensor, **copy).Wait());
  }
  return copy;
}

Future<> Memory::Bring(Value& value) const {
  if (Holds(value)) return Future<>::Ready({});
  if (value.variable() != nullptr)
    return Future<>::Ready(Invalid("a variable cannot leave its device"));
  Result<Value> copy = Allocate(value->dtype(), value->shape());
  if (!copy.ok()) return Future<>::Ready(copy.status());
  const Value source = std::exchange(value, *std::move(copy));
  return CopyAsync(source.Share(), value.Share());
}

Result<Value> Value::Adopt(const std::shared_ptr<Ledger>& ledger, Tensor tensor) {
  PLAIT_RETURN_IF_ERROR(tensor.status());
  if (!tensor.contiguous() || tensor.dtype() == DType::kBytes) {
    return Invalid("only a row-major tensor of bool or numbers can be taken without a copy");
  }
  if (ledger) PLAIT_RETURN_IF_ERROR(ledger->Charge(tensor.bytes()));
  return Value(new Block{.tensor = std::move(tensor), .adopted = true, .ledger = ledger});
}

Value Value::Variable(Value initial) {
  Tensor where;
  where.set_accelerator(initial->accelerator());
  return Value(new Block{.tensor = where, .cell = new Cell{.current = std::move(initial)}});
}

Value Value::View(std::size_t first, const Dims& shape) const {
  const Tensor& whole = block_->tensor;
  Block* base = block_->base != nullptr ? block_->base : block_;
  Value view(new Block{
      .tensor = Tensor(whole.data() + first * SizeOf(whole.dtype()), whole.dtype(), shape),
      .base = base});
  view.block_->tensor.set_accelerator(whole.accelerator());
  base->references.fetch_add(1, std::memory_order_relaxed);
  return view;
}

Tensor Value::Share() const {
  const Tensor& tensor = block_->tensor;
  Tensor shared(tensor.data(), tensor.dtype(), tensor.shape(), {}, std::make_shared<Value>(*this));
  shared.set_accelerator(tensor.accelerator());
  return shared;
}

Value::Pin::Pin(const Value& value) {
  const auto whole = [](Block* block) { return block->base != nullptr ? block->base : block; };
  block_ = whole(value.block_);
  // A variable's elements are replaced, but always by as many.
  const Value current = block_->cell != nullptr ? block_->cell->Read() : Value();
  const Block& elements = current ? *whole(current.block_) : *block_;
  ledger_ = elements.ledger;
  bytes_ = elements.tensor.bytes();
  if (ledger_ && block_->pins.fetch_add(1, std::memory_order_relaxed) == 0) {
    ledger_->Pin(bytes_);
  }
}

Value::Pin::~Pin() {
  if (ledger_ && block_->pins.fetch_sub(1, std::memory_order_relaxed) == 1) {
    ledger_->Unpin(bytes_);
  }
}

void Value::Destroy(Block* block) {
  if (block->base != nullptr || block->cell != nullptr) {
    const Value base(block->base);
    delete block->cell;
    delete block;
    return;
  }
  const std::size_t bytes = block->tensor.bytes();
  if (block->ledger) block->ledger->Refund(bytes);
  if (block->adopted) {
    delete block;
    return;
  }
  if (WantsHugePages(bytes)) FreeHugePages(block->tensor.data(), bytes);
  block->~Block();
  std::free(block);
}

}  // namespace plait
