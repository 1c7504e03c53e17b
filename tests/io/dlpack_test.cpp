#include "support/support.h"

#ifndef KILN_TEST_DLPACK

TEST(DLPack, IsInstalled) { GTEST_SKIP() << "dlpack.h 1.x was not found: see third_party/dlpack.cmake"; }

#else

#include <kiln/dlpack.h>

#include <array>
#include <cstring>

namespace kiln::test {
namespace {

KILN_DEVICE_SUITE(DLPack);

/// Another library's [2, 3] array of f32.
struct Producer {
  std::array<float, 7> values = {0, 1, 2, 3, 4, 5, 6};
  std::array<int64_t, 2> shape = {2, 3}, strides = {3, 1};
  int deleted = 0;
  DLManagedTensorVersioned managed = {
      .version = {1, 0},
      .manager_ctx = this,
      .deleter = [](DLManagedTensorVersioned* self) { ++static_cast<Producer*>(self->manager_ctx)->deleted; },
      .flags = 0,
      .dl_tensor = {values.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), strides.data(), 0}};
};

TEST_P(DLPack, EveryDTypeAndLayoutComesBackOverTheSameMemory) {
  using enum DType;
  for (const DType dtype : {f64, f32, f16, bf16, i64, i32, u8, boolean}) {
    const Tensor x = floats({0, 1, 2, 3, 4, 5}, {2, 3}, dtype);
    for (const Tensor& view : {x, scattered(x), x[1][2], x[0].expand({4, 3}), x.slice(1, 0, 0)}) {
      for (const Tensor& back : {from_dlpack(to_dlpack(view)), from_dlpack(to_dlpack<DLManagedTensor>(view))}) {
        EXPECT_TRUE(has_same_bits(back, view)) << dtype << ' ' << view.shape();
        EXPECT_EQ(back.device(), device());
        EXPECT_EQ(back.raw_data(), view.numel() == 0 ? nullptr : view.raw_data());
      }
    }
  }
}

TEST_P(DLPack, AnExportHoldsTheMemoryUntilItsDeleterIsCalled) {
  const size_t before = memory_stats(device()).allocated_bytes;
  DLManagedTensorVersioned* managed = to_dlpack(ones({1024}, on_device()));
  EXPECT_EQ(memory_stats(device()).allocated_bytes, before + 4096);
  managed->deleter(managed);
  EXPECT_EQ(memory_stats(device()).allocated_bytes, before);
}

TEST_P(DLPack, ACompiledStepsGradientStaysSharedAndWholeThroughTheNextCall) {
  const Tensor weight = ones({3}, on_device()).requires_grad_();
  auto step = compile([&](const Tensor& x) {
    weight.set_grad({});
    sum(weight * x).backward();
  });
  step(floats({1, 2, 3}));
  const Tensor gradient = weight.grad(), shared = from_dlpack(to_dlpack(gradient));
  step(floats({4, 5, 6}));
  EXPECT_TRUE(has_values(weight.grad(), {4, 5, 6}));
  EXPECT_TRUE(has_values(shared, {1, 2, 3}));
  EXPECT_EQ(shared.raw_data(), gradient.raw_data());
  EXPECT_TRUE(fails_with([&] { to_dlpack(weight); }, {"to_dlpack", "detach"}));
  EXPECT_TRUE(fails_with([&] { compile([&] { to_dlpack(gradient); })(); }, {"to_dlpack", "outside"}));
}

TEST(DLPackImport, ReadsNullStridesAnOffsetAndPinnedMemory) {
  Producer producer;
  DLTensor& array = producer.managed.dl_tensor;
  array.strides = nullptr;
  array.byte_offset = sizeof(float);
  array.device.device_type = kDLCUDAHost;
  Tensor row = from_dlpack(&producer.managed, {.copy = false})[1];
  EXPECT_EQ(row.data<float>(), &producer.values[4]);
  EXPECT_EQ(producer.deleted, 0);
  row = {};
  EXPECT_EQ(producer.deleted, 1);
  producer.managed.deleter = nullptr;
  EXPECT_TRUE(has_values(from_dlpack(&producer.managed), {1, 2, 3, 4, 5, 6}));
}

TEST(DLPackImport, CopiesWhatATensorCannotShare) {
  Producer read_only, reversed;
  read_only.managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  from_dlpack(&read_only.managed).fill_(9);
  EXPECT_EQ(read_only.values[0], 0);
  EXPECT_TRUE(fails_with([&] { from_dlpack(&read_only.managed, {.copy = false}); }, {"read-only"}));
  reversed.strides = {3, -1};
  reversed.managed.dl_tensor.data = &reversed.values[2];
  EXPECT_TRUE(has_values(from_dlpack(&reversed.managed), {2, 1, 0, 5, 4, 3}));
  EXPECT_TRUE(fails_with([&] { from_dlpack(&reversed.managed, {.copy = false}); }, {"negative strides"}));
  EXPECT_EQ(read_only.deleted + reversed.deleted, 4);
}

TEST(DLPackImport, CopiesAMisalignedArray) {
  Producer producer;
  alignas(float) std::array<char, 1 + sizeof(producer.values)> moved{};
  std::memcpy(&moved[1], producer.values.data(), sizeof(producer.values));
  DLTensor& array = producer.managed.dl_tensor;
  array.data = moved.data();
  array.byte_offset = 1;
  EXPECT_TRUE(has_values(from_dlpack(&producer.managed), {0, 1, 2, 3, 4, 5}));
  EXPECT_TRUE(fails_with([&] { from_dlpack(&producer.managed, {.copy = false}); }, {"multiple of 4"}));
  producer.strides = {3, -1};
  array.byte_offset += 2 * sizeof(float);
  EXPECT_TRUE(has_values(from_dlpack(&producer.managed, {.copy = true}), {2, 1, 0, 5, 4, 3}));
  EXPECT_EQ(producer.deleted, 3);
}

TEST(DLPackImport, RefusesWhatItCannotReadAndStillCallsTheDeleter) {
  const auto refuses = [](void (*spoil)(Producer&), std::string_view mention) {
    Producer producer;
    spoil(producer);
    EXPECT_TRUE(fails_with([&] { from_dlpack(&producer.managed); }, {mention}));
    EXPECT_EQ(producer.deleted, 1) << mention;
  };
  refuses([](Producer& p) { p.managed.version.major = 2; }, "version 2.0");
  refuses([](Producer& p) { p.managed.dl_tensor.dtype.lanes = 4; }, "4 lanes");
  refuses([](Producer& p) { p.managed.dl_tensor.dtype = {kDLInt, 16, 1}; }, "int16");
  refuses([](Producer& p) { p.managed.dl_tensor.device.device_type = kDLMetal; }, "device type 8");
  refuses([](Producer& p) { p.managed.dl_tensor.ndim = 9; }, "rank 9");
  refuses([](Producer& p) { p.managed.dl_tensor.data = nullptr; }, "null");
  refuses([](Producer& p) { p.shape[0] = -1; }, "negative size");
  refuses([](Producer& p) { p.strides[0] = INT64_MIN; }, "spans more than");
}

}  // namespace
}  // namespace kiln::test

#endif
