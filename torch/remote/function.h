// Calling a captured module's graph, whose arguments and results are whole storages.
#pragma once

#include <tuple>

#include "storage.h"

namespace plait::remote {

// Values are numbered: the arguments, and then each node's outputs. The first argument is the
// slots. If the graph draws, its second argument and its first result are the generator's state.
class Graph {
 public:
  // Its call and label, its inputs, how many outputs it has, its device, and its file and line.
  using Node = std::tuple<std::string, std::string, std::vector<int>, int, int, std::string, int>;

  // `homes` has for each tensor argument the device that it is a weight for, or -1. There is a
  // replica of it there for as long as it is not written to.
  Graph(const std::string& name, const std::vector<int>& homes, bool draws,
        const std::vector<Node>& nodes, const std::vector<int>& results, int first_device);

  // Gives each result as a tensor of so many bytes.
  std::vector<at::Tensor> Call(const std::string& slots, const std::vector<at::Tensor>& arguments,
                               const std::vector<std::size_t>& bytes) const;
  std::string Explain(const std::string& slots, const std::vector<at::Tensor>& arguments) const;

 private:
  Operands Bind(const std::string& slots, const std::vector<at::Tensor>& arguments,
                Site site) const;

  const PlacePtr first_;
  const bool draws_;
  std::vector<PlacePtr> homes_;
  std::vector<PlacePtr> result_places_;
  std::optional<Function> function_;
};

// A tensor of bytes that keeps what the storage of `tensor` holds now, whatever is written later.
at::Tensor Snapshot(const at::Tensor& tensor);
// Has the storage of `tensor` hold what that of `source` does.
void Rebind(const at::Tensor& tensor, const at::Tensor& source);

}  // namespace plait::remote
