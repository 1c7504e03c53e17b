#pragma once

#include <string>

#include "harness/lesson.h"
#include "harness/step.h"

namespace lesson {

/// Runs `check_op` on one step. Gives what is wrong with it, or "".
std::string check_step(const Lesson& lesson, const Step& step);

/// The largest difference between two results, as a share of the largest wanted value.
double difference(const kiln::Tensor& found, const kiln::Tensor& wanted);

/// Throws if a step's result is further from the shipped kernel's than rounding explains.
void require_close(const Step& step, double difference);

/// The sample with its inputs where the steps run.
kiln::Sample on_device(kiln::Sample sample);

}  // namespace lesson
