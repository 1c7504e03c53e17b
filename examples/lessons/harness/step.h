#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "kiln/kernel/call.h"

namespace lesson {

using kiln::Call;
using kiln::DType;

/// One row of a lesson: a kernel of a real op. See kiln::Kernel for `accepts`, `scratch`, `run` and `strided`.
struct Step {
  const char* op;
  const char* name;
  /// It is given only calls whose first floating tensor, among the inputs and then the outputs, has this dtype.
  DType dtype = DType::f32;
  bool (*accepts)(const Call&) = nullptr;
  size_t (*scratch)(const Call&) = nullptr;
  /// Null for a step that the simulator cannot run, whose code stands inside `#ifdef __CUDACC__`. It is then skipped.
  void (*run)(const Call&) = nullptr;
  bool strided = false;
  /// Multiplies the checks' tolerances, for a step that is less accurate on purpose.
  double tolerance_scale = 1;
  /// False if the order in which blocks run changes the result's last bits, as with atomic sums of floats.
  bool repeatable = true;
  /// True for a step that is wrong on purpose. The checks must find that, and their report is shown.
  bool is_broken = false;
  /// What its row asks for if `run` is null.
  const char* needs = "a GPU";
};

/// How the file with the steps is compiled.
struct Build {
  bool is_simulated;
  bool is_exercise;  ///< Or its solution.
};

/// Registers steps, in the order of their rows: `const Steps steps = {{.op = ..., .name = ..., .run = ...}, ...};`
struct Steps {
#ifdef LESSON_IS_SIMULATED
  Steps(std::initializer_list<Step> steps) : Steps(steps, Build{LESSON_IS_SIMULATED, LESSON_IS_EXERCISE}) {}
#endif
  Steps(std::initializer_list<Step> steps, Build build);
};

/// Input `i`'s elements as any type, such as CUDA's `__half`, where `Call::in` takes only kiln's.
template <class T>
const T* in(const Call& call, size_t i) {
  return static_cast<const T*>(call.input(i).raw_data());
}

/// Output `i`'s elements, likewise.
template <class T>
T* out(const Call& call, size_t i = 0) {
  return static_cast<T*>(call.output(i).raw_data());
}

/// For `accepts`: whether every input and output starts at a multiple of 16 bytes.
bool aligned_to_16(const Call& call);

}  // namespace lesson
