// Threads that each train a model of their own, from shared data.
#include <algorithm>
#include <cmath>
#include <memory>
#include <thread>

#include "io/files.h"
#include "nn/training_run.h"
#include "threads/together.h"

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(SeparateModels);

std::unique_ptr<optim::Optimizer> optimizer_for(int index, const TensorList& weights) {
  if (index == 0) return std::make_unique<optim::SGD>(weights, optim::SGDOptions{.lr = 0.01, .momentum = 0.9});
  return std::make_unique<optim::AdamW>(weights, optim::AdamWOptions{.lr = 1e-3});
}

/// Trains a copy of one model on one batch.
struct Lesson {
  explicit Lesson(Device on) : device(on) {}

  /// The losses, and then the model's state. Halfway it goes a step too far, and returns to a checkpoint.
  TensorList train(int index, bool is_compiled) const {
    SmallNet model(device);
    model.load_state_dict(start);
    const auto optimizer = optimizer_for(index, model.parameters());
    const auto eager = [&](const Tensor& images, const Tensor& labels) {
      const Tensor loss = cross_entropy(model(images), labels);
      optimizer->zero_grad();
      loss.backward();
      clip_grad_norm_(model.parameters(), 1);
      optimizer->step();
      return loss.detach();
    };
    auto compiled = compile(eager);
    const auto step = [&] { return is_compiled ? compiled(x, y) : eager(x, y); };
    const Checkpoint checkpoint(model, {{"optimizer", *optimizer}});

    TensorList results = {step()};
    checkpoint.save(folder / std::to_string(index));
    const Tensor undone = step();
    checkpoint.load(folder / std::to_string(index));
    results.push_back(step());
    EXPECT_TRUE(has_same_bits(results.back(), undone)) << "after the checkpoint of thread " << index;
    for (const auto& [name, value] : model.state_dict()) results.push_back(value);
    return results;
  }

  Device device;
  StateDict start = SmallNet(device).state_dict();
  Tensor x = SmallNet::images(device), y = SmallNet::labels(device);
  Folder folder;
};

TEST_P(SeparateModels, EagerStepsGiveTheBitsOfOneThread) {
  const Lesson lesson(device());
  expect_same_bits_as_alone(device(), [&](int index) { return lesson.train(index, false); });
}

TEST_P(SeparateModels, CompiledStepsGiveTheBitsOfOneThread) {
  const Lesson lesson(device());
  expect_same_bits_as_alone(device(), [&](int index) { return lesson.train(index, true); });
}

TEST_P(SeparateModels, AProfilerCountsOnlyItsOwnThread) {
  const Lesson lesson(device());
  expect_same_bits_as_alone(device(), [&](int index) {
    Profiler profiler;
    const ProfileRange range("thread " + std::to_string(index));
    TensorList results = lesson.train(index, index == 1);
    const Profile profile = profiler.stop();
    profile.save_trace(lesson.folder / ("trace " + std::to_string(index)));
    EXPECT_EQ(profile.ranges.size(), 1);
    EXPECT_GT(profile.launches.size(), 50);
    results.push_back(full({}, std::ssize(profile.launches)));
    return results;
  });
}

TEST_P(SeparateModels, OneThreadMayEmptyTheCacheAndReadItsFigures) {
  const Lesson lesson(device());
  expect_same_bits_as_alone(device(), [&](int index) {
    if (index > 0) return lesson.train(index, index == 1);
    Tensor total = zeros({}, on_device());
    for (int i = 1; i <= 50; ++i) {
      total = total + sum(ones({1000 * int64_t{i}}, on_device()));
      empty_cache();
      reset_peak_memory(device());
      const MemoryStats stats = memory_stats(device());
      EXPECT_LE(stats.allocated_bytes, stats.reserved_bytes);
    }
    return TensorList{total};
  });
}

TEST_P(SeparateModels, RunsWithDropoutAndShufflingLoseNoDrawAndSaveWhatTheyHold) {
  constexpr int steps = 9;
  const auto make_runs = [] {
    std::vector<std::unique_ptr<TrainingRun>> runs(thread_count);
    for (int index = 0; index < thread_count; ++index) runs[index] = std::make_unique<TrainingRun>(device(), index > 0);
    return runs;
  };
  for_each_use_of(device(), [&](Streams streams) {
    const Folder folder;
    const auto runs = make_runs();
    run_together(device(), streams, [&](int index) {
      runs[index]->train_to(steps);
      runs[index]->checkpoint.save(folder / std::to_string(index));
      return TensorList();
    });
    const RandomState after = random_state();
    for (const auto& run : make_runs()) run->train_to(steps);
    EXPECT_EQ(after.draw, random_state().draw);

    for (int index = 0; index < thread_count; ++index) {
      TrainingRun loaded(device(), false);
      EXPECT_FALSE(are_same(loaded.model.state_dict(), runs[index]->model.state_dict()));
      loaded.checkpoint.load(folder / std::to_string(index));
      EXPECT_TRUE(are_same(loaded.model.state_dict(), runs[index]->model.state_dict()));
      EXPECT_TRUE(std::isfinite(loaded.losses));
    }
  });
}

TEST_P(SeparateModels, ThreadsShareOutTheMasksThatOneThreadWouldDraw) {
  const Tensor x = ones({64}, on_device());
  const Work draw_masks = [&](int index) {
    const auto eager = [](const Tensor& values) { return dropout(values); };
    auto compiled = compile(eager);
    TensorList masks(20);
    for (Tensor& mask : masks) mask = index == 0 ? eager(x) : compiled(x);
    return masks;
  };
  const auto sorted = [](const std::vector<TensorList>& lists) {
    std::vector<std::vector<float>> masks;
    for (const TensorList& list : lists) {
      for (const Tensor& mask : list) masks.push_back(mask.to_vector<float>());
    }
    std::ranges::sort(masks);
    return masks;
  };
  std::vector<TensorList> alone(thread_count);
  for (TensorList& masks : alone) masks = draw_masks(0);
  for_each_use_of(device(), [&](Streams streams) {
    manual_seed(1);
    EXPECT_EQ(sorted(run_together(device(), streams, draw_masks)), sorted(alone));
  });
}

TEST(ThreadCount, MayChangeWhileOtherThreadsTrain) {
  const TeamsOfTwo teams;
  const Lesson lesson(Device::cpu());
  std::latch training(thread_count - 1);
  const std::vector<TensorList> results = run_together(Device::cpu(), Streams::the_default, [&](int index) {
    if (index > 0) {
      const std::unique_ptr<std::latch, void (*)(std::latch*)> done(&training, [](std::latch* l) { l->count_down(); });
      return lesson.train(index, index == 1);
    }
    for (int i = 0; !training.try_wait(); ++i) {
      set_num_threads(1 + i % 3);
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    return TensorList();
  });
  const Tensor loss = lesson.train(1, false)[1];
  for (int index = 1; index < thread_count; ++index) EXPECT_TRUE(is_close(results[index][1], loss, 1e-3));
}

}  // namespace
}  // namespace kiln::test
