// Exercise 0: the differences between neighbours. Check it with `./dev lesson 0 --exercise`.
#include <vector>

#include "judge.h"

using lesson::check;

// y[i] = x[i + 1] - x[i], for x of n elements and y of n - 1.
__global__ void subtract_neighbours(const float* x, float* y, int n) {
  // Your code goes here.
}

std::vector<float> differences(const std::vector<float>& x) {
  const int n = x.size();
  std::vector<float> y(n - 1);
  // And here: allocate, copy x to the GPU, launch, copy y back, and free.
  return y;
}

int main() { return lesson::judge_differences(differences); }
