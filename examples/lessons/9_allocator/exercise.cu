// Exercise 9: a cache of pinned buffers. Check it with `./dev lesson 9 --exercise`.
#include <deque>

#include "judge.h"

using namespace lesson;

// It reuses a buffer as `Allocator` reuses a block on one stream: at once. Mend it.
class PinnedPool {
 public:
  /// A buffer of `batch_bytes`, which the host may write now.
  float* take() {
    float* buffer;
    if (cached_.empty()) {
      must(cudaMallocHost(&buffer, batch_bytes));
    } else {
      buffer = cached_.front();
      cached_.pop_front();
    }
    return buffer;
  }

  /// The host is done with the buffer, and has queued a copy from it on `stream`.
  void give_back(float* buffer, cudaStream_t stream) { cached_.push_back(buffer); }

 private:
  std::deque<float*> cached_;
};

int main() { return judge_pool<PinnedPool>(); }
