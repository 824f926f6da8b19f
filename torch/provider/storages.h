// One call's storages on the worker: those that it is given, and those that it makes.
#pragma once

#include <vector>

#include "format.h"
#include "plait/kernel.h"

namespace plait::aten {

// What a kernel's context has refused.
struct Refused {
  Status status;
};

// Inputs are taken, and outputs given, in order. No elements are copied either way, but for a
// storage that is written while somebody else holds it, and a result that lies otherwise than the
// client expects. On a GPU, an input that is still in host memory is copied there.
class Storages {
 public:
  Storages(KernelContext& context, c10::Device device, int first_output)
      : context_(context), device_(device), output_(first_output) {}

  void Read(Reader& reader);
  at::Tensor View(std::size_t storage, const Layout& layout) const;
  // These two give bytes in host memory.
  at::Tensor OnHost(int input) const;
  at::Tensor NextInput() { return OnHost(TakeInput()); }

  void GiveWritten();
  // An undefined result, which nobody has asked for, becomes zeros.
  void Give(at::Tensor result, const Layout& expected);
  void Give(int output, const c10::Storage& storage, std::size_t bytes);
  int next_output() const { return output_; }

 private:
  struct Entry {
    c10::Storage storage;
    bool written = false;
    int lender = -1;  // The input whose memory it began with.
  };

  int TakeInput();
  c10::Storage Allocate(std::size_t bytes);
  c10::Storage Borrow(const Tensor& bytes) const;

  KernelContext& context_;
  const c10::Device device_;
  std::vector<Entry> entries_;
  int input_ = 0;
  int output_;
};

}  // namespace plait::aten
