#pragma once

#include <cstdint>

namespace simulator {

/// Global memory moves in aligned pieces of this many bytes.
inline constexpr int sector_bytes = 32;

/// Loads, or stores, of global memory. A request is one instruction of one warp.
struct GlobalTraffic {
  int64_t requests = 0;
  int64_t sectors = 0;  ///< The different ones that each request touches, added up.

  double sectors_per_request() const {
    return requests == 0 ? 0 : static_cast<double>(sectors) / static_cast<double>(requests);
  }
};

/// Loads, or stores, of shared memory.
struct SharedTraffic {
  int64_t requests = 0;
  int64_t passes = 0;     ///< In one pass, each of the 32 banks serves one word. Nsight Compute says "wavefronts".
  int64_t conflicts = 0;  ///< The passes that are needed only because lanes want different words of one bank.
};

/// What some launches did.
struct Counts {
  int64_t launches = 0;
  int64_t blocks = 0;
  GlobalTraffic loads;
  GlobalTraffic stores;
  SharedTraffic shared_loads;
  SharedTraffic shared_stores;
  int64_t atomics = 0;        ///< One for each thread's, on global or shared memory.
  int64_t barriers = 0;       ///< One for each block's.
  int64_t shuffles = 0;       ///< One for each warp's.
  int64_t scratch_bytes = 0;  ///< The temporary memory of a lesson's step, which its harness notes.

  /// What the loads and stores ask of the caches and the memory behind them.
  int64_t bytes_moved() const { return (loads.sectors + stores.sectors) * sector_bytes; }
  int64_t bank_conflicts() const { return shared_loads.conflicts + shared_stores.conflicts; }
};

}  // namespace simulator
