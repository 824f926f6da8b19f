#include "function.h"

#include "python.h"
#include "random.h"
#include "transfer.h"

namespace plait::remote {
namespace {

PlacePtr Numbered(int index) {
  return PlaceOf({c10::DeviceType::PrivateUse1, static_cast<c10::DeviceIndex>(index)});
}

// Gives it contents for all of its bytes.
Remote& Materialised(const at::Tensor& tensor) {
  Remote& remote = Remote::Checked(tensor);
  remote.PrepareRead();
  if (!remote.contents) Flat(tensor.storage().nbytes()).View(tensor.storage()).zero_();
  return remote;
}

Handle Replica(const Remote& remote, const PlacePtr& place, Site site) {
  auto& replicas = remote.contents->replicas;
  std::erase_if(replicas, [](const auto& it) { return Failed(it.second); });
  for (const auto& [where, handle] : replicas) {
    if (where == place) return handle;
  }
  Handle copy = remote.At(place, site);
  replicas.emplace_back(place, copy);
  return copy;
}

}  // namespace

Graph::Graph(const std::string& name, const std::vector<int>& homes, bool draws,
             const std::vector<Node>& nodes, const std::vector<int>& results, int first_device)
    : first_(Numbered(first_device)), draws_(draws) {
  GraphBuilder builder(name, first_->cluster);
  const Site site = UserSite();
  Symbols values;
  for (const int home : homes) homes_.push_back(home < 0 ? nullptr : Numbered(home));
  for (std::size_t i = 0; i < homes.size() + (draws ? 2 : 1); ++i) {
    values.push_back(builder.Argument({DType::kUInt8}, site));
  }
  std::vector<PlacePtr> places(values.size());
  for (const auto& [call, label, inputs, outputs, device, file, line] : nodes) {
    const PlacePtr place = Numbered(device);
    Terms terms;
    for (const int input : inputs) terms.emplace_back(values.at(input));
    Symbols made = builder.AddMany(
        "aten", terms, {{"call", call}, {"outputs", std::int64_t{outputs}}, {"label", label}},
        {place->options.device}, {Intern(file), line});
    if (!builder.status().ok()) Raise(builder.status());
    values.insert(values.end(), made.begin(), made.end());
    places.resize(values.size(), place);
  }
  Terms terms;
  for (const int result : results) {
    terms.emplace_back(values.at(result));
    result_places_.push_back(places[result]);
    TORCH_INTERNAL_ASSERT(places[result], "an argument cannot be a result");
  }
  Result<Function> function = builder.Finish(terms, site);
  if (!function.ok()) Raise(function.status());
  function_ = *std::move(function);
}

Operands Graph::Bind(const std::string& slots, const std::vector<at::Tensor>& arguments,
                     Site site) const {
  Operands operands = {Tensor(const_cast<char*>(slots.data()), DType::kUInt8,
                              {static_cast<std::int64_t>(slots.size())})};
  if (draws_) operands.push_back(operands[0]);  // Until the generator's state is known.
  for (std::size_t i = 0; const at::Tensor& tensor : arguments) {
    const PlacePtr& home = homes_.at(i++);
    if (tensor.is_cpu()) {
      operands.emplace_back(BytesOf(tensor));
      continue;
    }
    const Remote& remote = Materialised(tensor);
    const bool there = !home || home == remote.place;
    operands.emplace_back(there ? remote.contents->handle : Replica(remote, home, site));
  }
  return operands;
}

std::vector<at::Tensor> Graph::Call(const std::string& slots,
                                    const std::vector<at::Tensor>& arguments,
                                    const std::vector<std::size_t>& bytes) const {
  const Site site = UserSite();
  Operands operands = Bind(slots, arguments, site);
  std::vector<at::Tensor> tensors;
  {
    const python::WithoutGil released;
    std::optional<Drawing> drawing;
    if (draws_) operands[1] = drawing.emplace().StateAt(first_, site);
    const Called called =
        first_->cluster.Call(*function_, operands, {first_->options.device}, site);
    const std::size_t first = draws_ ? 1 : 0;
    if (draws_) {
      drawing->Leave(result_places_[0], called.results()[0]);
      if (first_->in_process) Wait(called.results()[0].Ready());  // It borrows this process's.
    }
    for (std::size_t i = first; i < result_places_.size(); ++i) {
      tensors.push_back(
          MakeTensor(result_places_[i], Flat(bytes.at(i - first)), called.results()[i]));
    }
  }
  RaiseIfInterrupted();
  return tensors;
}

std::string Graph::Explain(const std::string& slots,
                           const std::vector<at::Tensor>& arguments) const {
  const Result<std::string> text = first_->cluster.Explain(
      *function_, Bind(slots, arguments, UserSite()), {first_->options.device});
  if (!text.ok()) Raise(text.status());
  return *text;
}

at::Tensor Snapshot(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor.detach().clone();
  const Remote& remote = Materialised(tensor);
  at::Tensor snapshot = MakeTensor(remote.place, Flat(tensor.storage().nbytes()));
  Remote::Of(snapshot)->contents = remote.contents;
  return snapshot;
}

void Rebind(const at::Tensor& tensor, const at::Tensor& source) {
  const Remote& from = Remote::Checked(source);
  Remote::Of(tensor)->HoldFrom(from.place, from.contents->handle, UserSite());
}

}  // namespace plait::remote
