#include "kiln/detail/gradient_ops.h"

#include <atomic>

#include "kiln/ops/factory.h"
#include "kiln/ops/random.h"
#include "optimizer/many_tensors.h"

namespace kiln::optim::gradients {
namespace {

/// The dtype of the inputs from `first` on.
DType shared_dtype(const Call& call, size_t first) {
  const DType dtype = call.input(first).dtype();
  require(is_floating(dtype), "needs floating tensors but got ", dtype);
  for (size_t i = first; i < call.inputs().size(); ++i)
    require(call.input(i).dtype() == dtype, "input ", i, " is ", call.input(i).dtype(), " but must be ", dtype);
  return dtype;
}

TensorList sample_tensors(TensorList leading = {}) {
  for (const Shape& shape : {Shape{3, 7}, Shape{}, Shape{0, 2}, Shape{8300}})
    leading.push_back(randn(shape, {DType::f64}));
  return leading;
}

Tensor sample_number(double value) { return full({}, value, {DType::f64}); }

Cost cost_of_one_pass(const Call& call) {
  Cost total;
  for (size_t i = 0; i < call.inputs().size(); ++i) {
    total.bytes += static_cast<double>(call.input(i).nbytes()) * (call.writes(i) ? 2 : 1);
    total.operations += static_cast<double>(call.input(i).numel()) * 2;
  }
  return total;
}

// The norm adds up chunks of each tensor, whose totals wait in scratch memory, so threads do not change its bits.
constexpr int64_t chunk = 4096;

int64_t chunk_count(const Call& call) {
  int64_t count = 0;
  for (const Tensor& input : call.inputs()) count += ceil_div(input.numel(), chunk);
  return count;
}

/// With the kind known, the compiler makes a vector of the lanes.
template <TotalNorm::Kind kind, class T>
double chunk_total(const T* values, int64_t count, double p) {
  using C = Compute<T>;
  constexpr int lanes = 32;
  const TotalNorm norm{kind, p};
  C of_lane[lanes] = {};
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    for (int lane = 0; lane < lanes; ++lane)
      of_lane[lane] = norm(of_lane[lane], norm.term(convert<C>(values[i + lane])));
  }
  double total = 0;
  for (const C part : of_lane) total = norm(total, double{part});
  for (; i < count; ++i) total = norm(total, double{norm.term(convert<C>(values[i]))});
  return total;
}

void norm_on_cpu(const Call& call) {
  using Kind = TotalNorm::Kind;
  const auto norm = call.attrs<TotalNorm>();
  auto* const totals = call.scratch<double>();
  with_floating(call.input(0).dtype(), [&]<class T>() {
    const auto total_of = norm.kind == Kind::squares   ? chunk_total<Kind::squares, T>
                          : norm.kind == Kind::largest ? chunk_total<Kind::largest, T>
                                                       : chunk_total<Kind::powers, T>;
    std::vector<Span<T>> chunks;
    for (const Tensor& input : call.inputs()) {
      for (int64_t first = 0; first < input.numel(); first += chunk)
        chunks.push_back({input.data<T>() + first, std::min(chunk, input.numel() - first)});
    }
    parallel_for(std::ssize(chunks), grain_for(chunk), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) totals[i] = total_of(chunks[i].values, chunks[i].size, norm.p);
    });
    double total = 0;
    for (size_t i = 0; i < chunks.size(); ++i) total = norm(total, totals[i]);
    *call.out<Compute<T>>() = convert<Compute<T>>(norm.finish(total));
  });
}

const Op& total_norm_op = define_op({
    .name = TotalNorm::op,
    .infer =
        [](Call& call) {
          call.attrs<TotalNorm>();
          call.add_output({}, compute_dtype(shared_dtype(call, 0)));
        },
    .kernels = flat_kernels(DeviceType::cpu, are_all_dense, norm_on_cpu,
                            [](const Call& call) { return chunk_count(call) * sizeof(double); }),
    .samples =
        [] {
          using Kind = TotalNorm::Kind;
          return std::vector<Sample>{{sample_tensors(), TotalNorm{Kind::squares, 2}},
                                     {sample_tensors(), TotalNorm{Kind::largest, 0}},
                                     {sample_tensors(), TotalNorm{Kind::powers, 1.5}}};
        },
    .cost = cost_of_one_pass,
});

/// Tells whether all results are finite.
template <class T, class Functor>
bool rewrite_range(T* values, int64_t begin, int64_t end, Functor functor) {
  int overflows = 0;
  for (int64_t i = begin; i < end; ++i) {
    const Compute<T> result = functor(convert<Compute<T>>(values[i]));
    overflows |= is_finite(result) ? 0 : 1;
    values[i] = convert<T>(result);
  }
  return overflows == 0;
}

template <class Rewrite>
void rewrite_on_cpu(const Call& call) {
  const auto bound = call.attrs<Rewrite>().bind(call);
  const size_t count = call.inputs().size() - Rewrite::leading;
  const auto tensor_at = [&](size_t i) -> const Tensor& { return call.input(Rewrite::leading + i); };
  with_floating(call.input(Rewrite::leading).dtype(), [&]<class T>() {
    const auto functor = bound.template start<Compute<T>>();
    if (functor.is_idle) return;
    std::atomic<bool> overflowed = false;
    parallel_for_elements(count, tensor_at, parallel_grain, [&](size_t i, int64_t begin, int64_t end) {
      const Tensor& tensor = tensor_at(i);
      if (!rewrite_range(tensor.data<T>(), begin, end, functor) && Rewrite::reports_overflow) overflowed = true;
    });
    if constexpr (Rewrite::reports_overflow) {
      if (overflowed) bound.report_overflow();
    }
  });
}

template <class Rewrite>
const Op& define_rewrite(void (*infer_leading)(Call&), std::vector<Sample> (*samples)()) {
  const auto infer = [infer_leading](Call& call) {
    call.attrs<Rewrite>();
    infer_leading(call);
    shared_dtype(call, Rewrite::leading);
    for (size_t i = Rewrite::leading; i < call.inputs().size(); ++i) call.will_write(i);
  };
  return define_op({.name = Rewrite::op,
                    .infer = infer,
                    .kernels = flat_kernels(DeviceType::cpu, are_all_dense, rewrite_on_cpu<Rewrite>),
                    .samples = samples,
                    .cost = cost_of_one_pass});
}

const Op& clip_norm_op =
    define_rewrite<ClipNorm>([](Call& call) { require_number(call.input(0), "the norm"); },
                             [] {
                               return std::vector<Sample>{{sample_tensors({sample_number(3)}), ClipNorm{1}},
                                                          {sample_tensors({sample_number(3)}), ClipNorm{4}}};
                             });

const Op& clip_value_op = define_rewrite<ClipValue>([](Call& /*call*/) {},
                                                    [] {
                                                      return std::vector<Sample>{{sample_tensors(), ClipValue{0.5}}};
                                                    });

const Op& unscale_op = define_rewrite<Unscale>(
    [](Call& call) {
      require_number(call.input(0), "the scale");
      for (const size_t flag : {1, 2, 3}) require_scalar(call.input(flag), "a flag", DType::boolean);
      call.will_write(2);
      call.will_write(3);
    },
    [] {
      const auto sample = [](double scale, bool is_done) {
        return Sample{sample_tensors({sample_number(scale), full({}, is_done), full({}, false), full({}, false)}),
                      Unscale{}};
      };
      return std::vector{sample(4, false), sample(4, true)};
    });

void infer_scale_update(Call& call) {
  call.attrs<UpdateScale>();
  require_number(call.input(0), "the scale");
  require_scalar(call.input(1), "the count of finite steps", DType::i64);
  require_scalar(call.input(2), "the flag", DType::boolean);
  require_scalar(call.input(3), "the sum of the losses", call.input(0).dtype());
  for (const size_t input : {0, 1, 2, 3}) call.will_write(input);
}

void update_scale_on_cpu(const Call& call) {
  with_floating(call.input(0).dtype(), [&]<class T>() {
    call.attrs<UpdateScale>()(call.input(0).data<T>(), call.input(1).data<int64_t>(), call.input(2).data<bool>(),
                              call.input(3).data<T>());
  });
}

const Op& update_scale_op = define_op({
    .name = UpdateScale::op,
    .infer = infer_scale_update,
    .kernels = {{.name = "scalar", .run = update_scale_on_cpu}},
    .samples =
        [] {
          const auto sample = [](double scale, int finite_steps, bool overflowed) {
            return Sample{{sample_number(scale), full({}, finite_steps), full({}, overflowed), sample_number(3)},
                          UpdateScale{2, 0.25, 30}};
          };
          return std::vector{sample(64, 20, false), sample(64, 29, false), sample(64, 29, true), sample(0.5, 2, true),
                             sample(0.5, 20, false)};
        },
});

}  // namespace
}  // namespace kiln::optim::gradients
