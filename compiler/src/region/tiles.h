#pragma once

#include "builder.h"

/// How a region's rows are shared out, and whether it is then worth having.
namespace kiln::detail {

/// None if the device can have no region.
std::optional<RegionLimits> region_limits(Device device, int64_t rows);

/// Gives the region the tiles that seem quickest. Returns a guess at the seconds that it saves over its calls as the
/// other passes would fuse them, which is not positive if it saves none, or does not fit on the chip.
double choose_tiles(Region& region);

}  // namespace kiln::detail
