// Stands in for CUDA's header of this name.
#pragma once

#include "simulator/narrow_float.h"

using __half = simulator::NarrowFloat<simulator::float_to_half, simulator::half_to_float>;
using __half2 = simulator::Vector2<__half>;
using half = __half;
using half2 = __half2;

__device__ inline __half __float2half(float x) { return x; }
__device__ inline __half __float2half_rn(float x) { return x; }
__device__ inline float __half2float(__half x) { return x; }
__device__ inline __half __hadd(__half a, __half b) { return a + b; }
__device__ inline __half __hsub(__half a, __half b) { return a - b; }
__device__ inline __half __hmul(__half a, __half b) { return a * b; }
__device__ inline __half2 __floats2half2_rn(float x, float y) { return {x, y}; }
__device__ inline float2 __half22float2(__half2 pair) { return {pair.x, pair.y}; }
