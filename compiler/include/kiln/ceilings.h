#pragma once

#include "kiln/device.h"

namespace kiln {

/// The bytes a second, read plus written, that an elementwise op streams through memory far larger than the caches.
/// It is measured once for each device and number of threads, which takes up to a second and 1 GiB.
double memory_bandwidth(Device device);

/// The most f32 operations a second, with two for each fused multiply-add: from a GPU's lanes and clock, without its
/// matrix units, or measured once on the CPU threads that kiln uses.
double peak_flops(Device device);

}  // namespace kiln
