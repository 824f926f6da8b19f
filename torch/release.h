// Which release of PyTorch the adapter is compiled for.
#pragma once

#include <torch/version.h>

#define PLAIT_TORCH_SINCE(major, minor) \
  (TORCH_VERSION_MAJOR * 1000 + TORCH_VERSION_MINOR >= (major) * 1000 + (minor))
