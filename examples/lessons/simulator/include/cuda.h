// Programs often include this, and need only what nvcc includes anyway.
#pragma once

#include <cuda_runtime.h>
