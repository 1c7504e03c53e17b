#pragma once

/// Before a loop: no iteration reads or writes what another writes, so g++ need not check its pointers for overlap.
/// Clang's pragma for this would also let it reorder sums, so it keeps its checks.
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#define KILN_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#else
#define KILN_INDEPENDENT_ITERATIONS
#endif
