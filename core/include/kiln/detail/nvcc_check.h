#pragma once

// nvcc 12.0.76 silently ends a designated initializer at the first member that it skips, in all of the host's code.
// `{.name = "mine", .run = run}` would lose its kernel, and `{.device = gpu}` its device, so such an nvcc is refused.
#ifdef __CUDACC__
namespace kiln::detail {

struct ThreeMembers {
  int first = 0, skipped = 0, last = 0;
};
inline constexpr ThreeMembers with_a_gap{.first = 1, .last = 1};
static_assert(with_a_gap.last == 1, "this nvcc miscompiles designated initializers: kiln needs nvcc 12.1 or later");

}  // namespace kiln::detail
#endif
