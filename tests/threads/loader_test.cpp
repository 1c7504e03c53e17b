// A loader's workers beside a thread that trains and draws.
#include "threads/together.h"

namespace kiln::test {
namespace {

struct NoisyRows : io::Dataset {
  int64_t size() const override { return 30; }
  TensorList get(int64_t index) const override {
    return {rows[index] + randn({4}), full({1}, index % 2, {DType::f32})};
  }

  Tensor rows = linspace(0, 1, 120).view({30, 4});
};

KILN_DEVICE_SUITE(LoaderThreads);

TEST_P(LoaderThreads, LeaveTrainingAsItIsWithoutThem) {
  const auto train = [](int64_t workers) {
    manual_seed(1);
    nn::Linear model(4, 1);
    model.to(device());
    optim::SGD optimizer(model.parameters(), {.lr = 0.1});
    const auto batches =
        io::batches(NoisyRows(), {.size = 7, .shuffle = true, .num_workers = workers, .device = device()});
    *batches.begin();  // a pass that is left early
    for (const auto& [x, y] : batches) {
      optimizer.zero_grad();
      mse_loss(model(dropout(x)), y).backward();
      optimizer.step();
    }
    return model.weight;
  };
  EXPECT_TRUE(has_same_bits(train(thread_count), train(0)));
}

}  // namespace
}  // namespace kiln::test
