// Tries an answer to exercise 0.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <vector>

namespace lesson {

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  std::printf("FAILED: CUDA says: %s\n", cudaGetErrorString(error));
  std::exit(1);
}

/// Gives the program's exit status. The sizes are part of a block, a whole one, one more, and several.
inline int judge_differences(std::vector<float> (*differences)(const std::vector<float>&)) {
  for (const int n : {2, 257, 258, 1000}) {
    std::vector<float> squares(n);
    for (int i = 0; i < n; ++i) squares[i] = i * i;
    const std::vector<float> found = differences(squares);
    for (int i = 0; i < n - 1; ++i) {
      if (found.at(i) == 2 * i + 1) continue;
      std::printf("FAILED: for %d squares, y[%d] is %g but should be %d\n", n, i, found[i], 2 * i + 1);
      std::printf("Hint: follow program.cu's four steps. Sizes are in bytes, and y is one element shorter than x.\n");
      return 1;
    }
  }
  std::printf("The exercise is solved.\n");
  return 0;
}

}  // namespace lesson
