// The solution of exercise 9.
#include <deque>

#include "judge.h"

using namespace lesson;

class PinnedPool {
 public:
  // A stream's events are reached in order, so only the oldest is worth asking for.
  float* take() {
    float* buffer;
    if (cached_.empty() || !is_reached(cached_.front().copied)) {
      must(cudaMallocHost(&buffer, batch_bytes));
    } else {
      buffer = cached_.front().buffer;
      must(cudaEventDestroy(cached_.front().copied));
      cached_.pop_front();
    }
    return buffer;
  }

  void give_back(float* buffer, cudaStream_t stream) { cached_.push_back({buffer, mark(stream)}); }

 private:
  struct Cached {
    float* buffer;
    cudaEvent_t copied;
  };

  std::deque<Cached> cached_;
};

int main() { return judge_pool<PinnedPool>(); }
