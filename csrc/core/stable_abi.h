// Include this before PyTorch's stable headers. It holds them to what every release from 2.10 has.
#pragma once

#define TORCH_TARGET_VERSION 0x020a000000000000
#include <torch/csrc/stable/c/shim.h>
