#include "op.h"

#include <ATen/autocast_mode.h>
#include <c10/core/DefaultDtype.h>

#include <algorithm>

#include "forecast.h"
#include "placement.h"
#include "python.h"
#include "random.h"
#include "transfer.h"

namespace plait::remote {
namespace {

using aten::ForEachTensor;
using Arguments = std::span<c10::IValue>;

// The op writes to a local tensor, or is to make one, so its remote inputs come here.
void RunHere(const c10::OperatorHandle& op, const Traits& traits, Arguments arguments,
             torch::jit::Stack& stack) {
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  const torch::jit::Stack given(arguments.begin(), arguments.end());
  for (int index = 0; c10::IValue & value : arguments) {
    const bool writes = std::ranges::count(traits.writes, index++) > 0;
    value = MapTensors(value, [&](const at::Tensor& tensor) {
      if (!tensor.is_privateuseone()) return tensor;
      at::Tensor here = Fetch(tensor);
      if (writes) written.emplace_back(tensor, here);
      return here;
    });
  }
  op.callBoxed(stack);
  for (const auto& [there, here] : written) there.resize_(here.sizes()).copy_(here);
  for (std::size_t i = stack.size() - traits.aliases.size(); const int alias : traits.aliases) {
    if (alias >= 0) stack[i] = given[alias];
    ++i;
  }
}

// Autocast is still on if the op has no rule of its own. A GPU's rules cover more ops than the
// CPU's, so there it is kept from the kernels that have no need of it.
std::uint8_t AutocastFlag(const Traits& traits, const Place& place) {
  if (!at::autocast::is_autocast_enabled(c10::kCPU)) return 0;
  if (!traits.casts_inside && place.IsGpu()) return 0;
  return at::autocast::get_autocast_dtype(c10::kCPU) == at::kHalf ? aten::kCastsToHalf
                                                                  : aten::kCastsToBFloat16;
}

class Issue {
 public:
  Issue(const c10::OperatorHandle& op, const Traits& traits, Arguments arguments, PlacePtr place)
      : op_(op),
        traits_(traits),
        arguments_(arguments),
        place_(std::move(place)),
        active_(traits.Active(arguments.data())) {}

  torch::jit::Stack Run() {
    if (autocast_ == 0 || !traits_.casts_inside) forecast_ = Foresee(op_, traits_, arguments_);
    for (const int index : traits_.writes) {
      ForEachTensor(arguments_[index], [&](const at::Tensor& it) { written_.push_back(it); });
    }
    if (traits_.draws && active_ && traits_.generator >= 0 &&
        IsOwnGenerator(arguments_[traits_.generator])) {
      generator_ = arguments_[traits_.generator].toGenerator();
    }
    if (forecast_ && forecast_->results.empty() && written_.empty()) forecast_.reset();
    if (forecast_) Prepare();
    WriteArguments();
    if (traits_.draws && active_ && !generator_.defined()) drawing_.emplace();
    return forecast_ ? Stream() : Ask();
  }

 private:
  // A storage that the op uses.
  struct Use {
    at::Tensor tensor;
    Remote* remote;  // Null for a local one, which is sent along.
    bool written = false;
    bool read = false;  // What is overwritten whole need not exist, and so recovers from an error.
  };

  void Prepare() {
    for (std::size_t i = 0; i < written_.size(); ++i) {
      Layout after = forecast_->written[i];
      after.offset = written_[i].storage_offset();
      if (written_[i].sizes() != c10::IntArrayRef(after.sizes)) Reshape(written_[i], after);
    }
  }

  void WriteArguments() {
    for (int index = 0; const c10::IValue& value : arguments_) {
      const bool written = std::ranges::count(traits_.writes, index) > 0 ||
                           (active_ && std::ranges::count(traits_.hidden_writes, index) > 0);
      ++index;
      values_.PutValue(value, [&](const at::Tensor& tensor) { WriteTensor(tensor, written); });
    }
  }

  void WriteTensor(at::Tensor tensor, bool written) {
    if (IsNumber(tensor)) return values_.PutNumber(tensor.item());
    Remote* remote = Remote::Of(tensor);
    if (remote != nullptr && remote->place->owner != place_->owner && !written) {
      return WriteTensor(Fetch(tensor), false);
    }
    if (remote == nullptr) {
      TORCH_CHECK(tensor.is_cpu() && !written, op_.operator_name(), " on a worker cannot ",
                  written ? "write to" : "use", " a tensor on ", tensor.device());
      tensor = Pack(tensor);
      values_.PutTensor(uses_.size(), Layout::Packed(tensor));
      return uses_.push_back({std::move(tensor), nullptr, false, true});
    }
    const bool overwritten = written && traits_.overwrites;
    if (!overwritten) remote->PrepareRead();
    if (remote->place != place_ && !written && 2 * tensor.nbytes() < tensor.storage().nbytes()) {
      tensor = tensor.clone();  // So that the rest of its storage need not travel.
      remote = Remote::Of(tensor);
    }
    const auto [entry, first] = numbers_.emplace(remote, uses_.size());
    values_.PutTensor(entry->second, Layout::Of(tensor));
    if (first) uses_.push_back({tensor, remote});
    uses_[entry->second].read |= !overwritten || !Fills(tensor);
    uses_[entry->second].written |= written;
  }

  // Its outputs are a description if it is asked for one, the storages that it writes, the
  // generator's state if it draws, and `results` more.
  Handles Send(std::size_t results) {
    const bool draws = drawing_ || generator_.defined();
    aten::Writer call;
    call.Put(aten::kRelease).PutText(op_.operator_name().name);
    call.PutText(op_.operator_name().overload_name).Put(c10::get_default_dtype_as_scalartype());
    call.Put<std::uint8_t>((forecast_ ? 0 : aten::kDescribes) | (draws ? aten::kDraws : 0) |
                           autocast_);
    call.PutCount(uses_.size());
    Operands inputs;
    inputs.reserve(uses_.size() + 1);
    Ints consumed;
    std::size_t outputs = results + (forecast_ ? 0 : 1) + (draws ? 1 : 0);
    for (const auto& [tensor, remote, written, read] : uses_) {
      const bool held = remote == nullptr || (read && remote->contents);
      call.Put<std::uint8_t>((held ? aten::kHeld : 0) | (written ? aten::kWritten : 0));
      call.Put<std::uint64_t>(remote != nullptr ? tensor.storage().nbytes() : 0);
      outputs += written ? 1 : 0;
      // An op that is waited for leaves the old contents whole, in case it fails.
      if (written && held && forecast_ && remote->contents.use_count() == 1 && !remote->recovers) {
        consumed.push_back(static_cast<std::int64_t>(inputs.size()));
      }
      if (!held) continue;
      remote != nullptr ? inputs.emplace_back(remote->At(place_, site_))
                        : inputs.emplace_back(BytesOf(tensor));
    }
    if (drawing_) inputs.push_back(drawing_->StateAt(place_, site_));
    if (generator_.defined()) inputs.emplace_back(BytesOf(generator_.get_state()));
    call.PutRaw(values_.bytes());
    if (forecast_) {
      for (const at::Tensor& tensor : written_) call.PutLayout(Layout::Of(tensor));
      call.PutRaw(forecast_->outcome);
    }
    Attributes attributes;
    attributes.Add("call", std::move(call.bytes()));
    attributes.Add("outputs", static_cast<std::int64_t>(outputs));
    attributes.Add("label", Label(op_.operator_name().name));
    if (!consumed.empty()) attributes.Add("consumes", std::move(consumed));
    return place_->cluster.RunMany("aten", inputs, attributes, place_->options, site_);
  }

  torch::jit::Stack Stream() {
    Handles outputs = Send(forecast_->results.size());
    aten::Reader outcome(forecast_->outcome);
    return Finish(outputs, outcome);
  }

  torch::jit::Stack Ask() {
    std::size_t results = std::ranges::count(traits_.aliases, -1);
    while (true) {
      Handles outputs = Send(results);
      const Tensor bytes = Wait(outputs[0].Fetch());
      aten::Reader outcome({reinterpret_cast<const char*>(bytes.data()), bytes.bytes()});
      std::vector<Layout> after(written_.size());
      for (Layout& layout : after) layout = outcome.GetLayout();
      std::size_t count = 0;
      aten::Reader ahead = outcome;
      ReadResults(ahead, [&](const Layout& /*layout*/) {
        ++count;
        return at::Tensor();
      });
      if (count > std::exchange(results, count)) continue;  // It gives a list.
      for (std::size_t i = 0; i < after.size(); ++i) Reshape(written_[i], after[i]);
      return Finish(std::span(outputs).subspan(1), outcome);
    }
  }

  template <typename Make>
  torch::jit::Stack ReadResults(aten::Reader& outcome, const Make& make) const {
    torch::jit::Stack results;
    for (std::size_t i = 0; const int alias : traits_.aliases) {
      const c10::TypePtr& type = op_.schema().returns()[i++].type();
      const auto tensor = [&](std::size_t /*storage*/, const Layout& it) { return make(it); };
      results.push_back(alias >= 0 ? arguments_[alias] : outcome.GetValue(type, tensor));
    }
    return results;
  }

  torch::jit::Stack Finish(std::span<Handle> outputs, aten::Reader& outcome) {
    auto next = outputs.begin();
    for (const Use& use : uses_) {
      if (use.written) use.remote->HoldFrom(place_, std::move(*next++), site_);
    }
    if (generator_.defined()) {
      const Layout layout = Flat(generator_.get_state().nbytes());
      generator_.set_state(Fetch(MakeTensor(place_, layout, std::move(*next++))));
    } else if (drawing_) {
      const Handle state = *next++;
      drawing_->Leave(place_, state);
      // Such a worker borrows this process's generator, which nothing else may use meanwhile.
      if (place_->in_process && traits_.generator < 0) Wait(state.Ready());
    }
    return ReadResults(
        outcome, [&](const Layout& it) { return MakeTensor(place_, it, std::move(*next++)); });
  }

  const c10::OperatorHandle& op_;
  const Traits& traits_;
  const Arguments arguments_;
  const PlacePtr place_;
  const bool active_;
  const std::uint8_t autocast_ = AutocastFlag(traits_, *place_);
  const Site site_ = UserSite();
  std::shared_ptr<const Forecast> forecast_;
  c10::SmallVector<at::Tensor, 2> written_;  // As the schema declares.
  c10::SmallVector<Use, 4> uses_;
  ska::flat_hash_map<const Remote*, std::size_t> numbers_;  // In `uses_`.
  aten::Writer values_;
  at::Generator generator_;  // The caller's own.
  std::optional<Drawing> drawing_;
};

}  // namespace

void RunOp(const c10::OperatorHandle& op, const Traits& traits, torch::jit::Stack& stack) {
  const Arguments arguments = std::span(stack).last(op.schema().arguments().size());
  PlacePtr place = ChoosePlace(traits, arguments);
  if (!place) return RunHere(op, traits, arguments, stack);
  torch::jit::Stack results = Issue(op, traits, arguments, std::move(place)).Run();
  torch::jit::drop(stack, arguments.size());
  std::ranges::move(results, std::back_inserter(stack));
  RaiseIfInterrupted();
}

}  // namespace plait::remote
