// The op "aten", whose kernel is PyTorch's. This side knows only storages, as tensors of bytes.
// What they hold and what is done with them is in the attribute "call", which docs/wire.md
// describes.
//
// The kernel is in a library that is compiled for the installed PyTorch. A worker asks Python for
// it when the op first runs, and so pays nothing for PyTorch unless it is used.
#pragma once

#include <string>
#include <string_view>

#include "plait/attributes.h"

namespace plait::kernels {

// What errors and timelines call an op: one of PyTorch's by its "label", like "addmm in
// encoder.fc".
std::string_view LabelOf(std::string_view op, const Attributes& attributes);

// The interpreter to ask: PLAIT_PYTHON, else the one that was set here, else python3.
std::string Python();
void SetPython(std::string path);

// Has PyTorch's CUDA kernels loaded along with the rest.
void ExpectCuda();

}  // namespace plait::kernels
