#pragma once

/// Layers have PyTorch's options, parameter names, shapes and initialisation. They start on the CPU, in f32.

#include "kiln/nn/activation.h"
#include "kiln/nn/attention.h"
#include "kiln/nn/checkpointing.h"
#include "kiln/nn/conv.h"
#include "kiln/nn/copying.h"
#include "kiln/nn/init.h"
#include "kiln/nn/linear.h"
#include "kiln/nn/module.h"
#include "kiln/nn/module_list.h"
#include "kiln/nn/normalization.h"
#include "kiln/nn/pool.h"
#include "kiln/nn/recurrent.h"
#include "kiln/nn/resample.h"
#include "kiln/nn/sequential.h"
#include "kiln/nn/utility.h"
