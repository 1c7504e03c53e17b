#pragma once

/// Before a loop: no iteration reads or writes what another writes, so g++ need not check its pointers for overlap.
/// Clang's pragma for this would also let it reorder sums, so it keeps its checks.
///
/// Use this in place of restrict pointers, which `./dev lint` refuses in host code. Their promise holds for one call.
/// But when g++ inlines that call into a loop and unrolls it, it holds the promise against the other calls too, and
/// where one call reads what the one before it wrote, g++ 13 then reads the older value.
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#define KILN_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#else
#define KILN_INDEPENDENT_ITERATIONS
#endif
