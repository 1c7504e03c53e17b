#pragma once

#include "result.h"

namespace bench {

/// Each of these checks a case and then times it, into `result`. It throws if the check fails.

/// The kernels of one call. With `each_kernel`, once more for each kernel that could have been chosen.
void measure_kernel(Result& result, Device device, const Timing& timing, bool each_kernel);

/// One training step, by the wall clock: forward, loss, backward and AdamW, on a batch that is on the device.
/// With `explains`, a compiled step also gives its plan, measured.
void measure_training(Result& result, Device device, const Timing& timing, bool explains);

/// Adds the first calls to the result of a compiled step. `command` prints `first_call_seconds` in a fresh process.
void measure_first_calls(Result& result, const std::vector<std::string>& command);

/// The first call of a compiled step, by the wall clock. The device, the model and the batch are ready before it.
double first_call_seconds(const Case& source, Device device);

}  // namespace bench
