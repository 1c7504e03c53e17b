// Stands in for CUDA's header of this name.
#pragma once

#include "simulator/narrow_float.h"

using __nv_bfloat16 = simulator::NarrowFloat<simulator::float_to_bfloat16, simulator::bfloat16_to_float>;
using __nv_bfloat162 = simulator::Vector2<__nv_bfloat16>;

__device__ inline __nv_bfloat16 __float2bfloat16(float x) { return x; }
__device__ inline float __bfloat162float(__nv_bfloat16 x) { return x; }
__device__ inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) { return {x, y}; }
__device__ inline float2 __bfloat1622float2(__nv_bfloat162 pair) { return {pair.x, pair.y}; }
