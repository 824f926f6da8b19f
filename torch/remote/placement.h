// Where an op runs whose tensors are in several places.
#pragma once

#include <span>

#include "storage.h"
#include "traits.h"

namespace plait::remote {

// Null for this process. An op runs where it writes, or else on the device that it names. Any other
// goes to its weights, then to most of its bytes, and then to what was computed last.
PlacePtr ChoosePlace(const Traits& traits, std::span<const c10::IValue> arguments);

// Copies the tensors that the op only reads to where it runs, in a way that autograd sees. Then
// all that the op saves is in one place, and each gradient goes back to where it belongs.
void GatherInputs(const Traits& traits, std::span<c10::IValue> arguments);

}  // namespace plait::remote
