#pragma once

#include "kiln/random.h"

/// For a thread that works beside the one that trains, and must not disturb it.
namespace kiln::detail {

/// Until the scope ends, this thread draws from a random sequence of its own, and the process's stands still.
class OwnRandomSequence {
 public:
  explicit OwnRandomSequence(RandomState start);
  ~OwnRandomSequence();
  OwnRandomSequence(const OwnRandomSequence&) = delete;
  OwnRandomSequence& operator=(const OwnRandomSequence&) = delete;

 private:
  RandomState state_;
  RandomState* previous_;
};

/// From now on this thread runs all the ranges of its CPU kernels itself. Their results stay the same.
void run_kernels_alone();

}  // namespace kiln::detail
