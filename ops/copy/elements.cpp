#include "copy/elements.h"

#include <algorithm>
#include <cstring>

#include "copy/cpu_tiles.h"
#include "elementwise/short_rows.h"
#include "kiln/detail/functor_source.h"
#include "kiln/kernel/parallel.h"

namespace kiln::detail {
namespace {

// A plain copy or fill takes nothing from the heap, so that it cannot fail halfway through a step or a load.
ElementwiseLoop make_copy_loop(const Call& call, const Tensor& out, const Operand& source, Scalar number, DType as) {
  static const auto* const no_tensor = new TensorList(1);
  if (!source.is_tensor()) return make_loop(out, *no_tensor, &number, as);
  if (call.inputs().size() == 1 && call.input(0).is_same(source.tensor()))
    return make_loop(out, call.inputs(), &number, as);
  return make_loop(out, {source.tensor()}, &number, as);
}

/// Converts the number once, and not for each element.
void fill_flat(const ElementwiseLoop& loop) {
  with_dtype(loop.out.dtype, [&]<class T>() {
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, T>;  // a loop over structs would not vectorise
    const auto bits = bit_cast<Bits>(convert<T>(loop.numbers[0].as<Compute<T>>()));
    auto* const to = static_cast<Bits*>(loop.out.data);
    parallel_for(loop.count, 2 * parallel_grain,
                 [=](int64_t begin, int64_t end) { std::fill(to + begin, to + end, bits); });
  });
}

}  // namespace

void copy_elements(const Call& call, const Tensor& out, const Operand& source) {
  if (out.numel() == 0) return;
  // A number is rounded straight to the output's dtype; a tensor is read exactly, and converted as it is stored.
  const Scalar number = out.dtype() == DType::boolean ? Scalar(source.number().as<bool>()) : source.number();
  const bool narrows = is_floating(out.dtype()) && size_of(out.dtype()) == 2;  // which goes by way of f32 anyway
  const DType read_as = compute_dtype(source.is_tensor() && !narrows ? source.tensor().dtype() : out.dtype());
  const ElementwiseLoop loop = make_copy_loop(call, out, source, number, read_as);
#ifdef KILN_WITH_CUDA
  if (call.device().is_cuda()) return copy_elements_on_cuda(call, loop);
#else
  static_cast<void>(call);
#endif
  if (copy_by_tiles(loop)) return;
  const bool is_flat = loop.rank == 1 && loop.out.strides[0] == 1;
  if (is_flat && !source.is_tensor()) return fill_flat(loop);
  if (!is_flat || loop.in[0].dtype != out.dtype() || loop.in[0].strides[0] != 1) {
    return with_compute_type<functors::Identity>(loop, [&]<class T>() {
      run_in_buffers(loop, block_function<functors::Identity, T>(std::index_sequence<0>()), true);
    });
  }
  parallel_for(static_cast<int64_t>(out.nbytes()), 8 * parallel_grain, [&](int64_t begin, int64_t end) {
    std::memmove(static_cast<char*>(loop.out.data) + begin, static_cast<const char*>(loop.in[0].data) + begin,
                 end - begin);
  });
}

DefinedFunctor identity_functor() {
  return {{functors::Identity::source, Domain::numeric, 1}, run_on_cpu<functors::Identity>};
}

std::vector<Kernel> copying_kernels(void (*run)(const Call&)) {
  return {
      {.name = "copy", .device = DeviceType::cpu, .strided = true, .run = run, .may_fuse = true},
      {.name = "copy", .device = DeviceType::cuda, .strided = true, .run = run, .may_overlap = true, .may_fuse = true}};
}

}  // namespace kiln::detail
