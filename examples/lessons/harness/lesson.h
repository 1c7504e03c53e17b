// What a lesson's lesson.cpp includes: the calls on which its steps are checked and measured.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kiln/kernel/op.h"
#include "simulator/counts.h"

namespace lesson {

/// A kernel that kiln already has for the op, such as a library's, as a row after the steps. It needs a GPU.
struct Rival {
  std::string label;
  std::string kernel;  ///< Its `Kernel::name`.
  bool tf32 = false;   ///< Whether it may round its inputs to TF32.
};

/// One call of an op, and a row for each of the op's steps that accepts it.
struct Table {
  std::string op;
  /// What `check_op` tries the op's steps on: small, with ragged edges and several blocks. One table of an op is
  /// enough to give them. If none does, they are the op's own.
  std::function<std::vector<kiln::Sample>()> samples = {};
  /// The call that the simulator counts, in the dtypes that it is to have: a few million accesses at most.
  /// Without it, the steps are checked and not measured.
  std::function<kiln::Sample()> simulated = {};
  /// The call that a GPU times: larger than its caches. The harness moves the inputs there.
  std::function<kiln::Sample()> timed = {};
  std::vector<Rival> rivals = {};
  /// Whether the last row, the kernel that kiln chooses, may round its inputs to TF32.
  bool tf32 = false;
  /// False for no such row, as for an op that the lesson defines itself.
  bool is_built_in = true;
  /// Whether the simulator's table has a column for the temporary memory that each step asks for.
  bool shows_scratch = false;
};

struct Lesson {
  std::string title;
  /// A program prints those for which it has a step: kernels.cu, exercise.cu and solution.cu each make a program.
  std::vector<Table> tables;
  /// Printed when the exercise fails.
  std::string hint = {};
  /// What the exercise must achieve in the simulator besides right values. Gives what is lacking, or "".
  std::function<std::string(const simulator::Counts&)> goal = {};
  /// Runs after the tables of kernels.cu, if all is right, on the GPU or (with the simulator) the CPU. It may throw.
  std::function<void(kiln::Device)> finale = {};
};

/// Each lesson.cpp defines it.
Lesson describe();

}  // namespace lesson
