// gather and scatter_add, each of which is the other's gradient.
#include "index/gather.h"

#include <cstring>

#include "elementwise/widened.h"
#include "index/task_buffers.h"
#include "kiln/detail/trace.h"
#include "kiln/kernel.h"

namespace kiln {
namespace {

using detail::SelectAttrs;
using detail::Selection;

/// The shape of the tensor that the index points into.
Shape indexed_shape(const Call& call) {
  const Tensor& index = call.input(1);
  const auto& attrs = call.attrs<SelectAttrs>();
  detail::require_index_dtype(index);
  Shape shape = index.shape();
  shape[attrs.dim] = attrs.size;
  return shape;
}

void require_shape(const Tensor& tensor, const Shape& shape) {
  require(tensor.shape() == shape, "the index needs a tensor of shape ", shape, " but got ", tensor.shape());
}

void infer_gather(Call& call) {
  require_shape(call.input(0), indexed_shape(call));
  call.add_output(call.input(1).shape(), call.input(0).dtype());
}

template <class Bits, class Checked>
void gather_range(const detail::ElementwiseLoop& loop, Checked checked, int64_t stride, int64_t begin, int64_t end) {
  const auto &index = loop.in[0], &lines = loop.in[1];
  const int64_t length = loop.sizes[0], index_step = index.strides[0], line_step = lines.strides[0];
  for (int64_t run = begin / length; run * length < end; ++run) {
    const int64_t start = detail::start_of_run(loop, index, run), at = run * length;
    const int64_t first = std::max<int64_t>(begin - at, 0), last = std::min(end - at, length);
    const Bits* from = static_cast<const Bits*>(lines.data) + detail::start_of_run(loop, lines, run);
    Bits* out = static_cast<Bits*>(loop.out.data) + at;
    if (index_step == 0 && line_step == 1) {
      std::memcpy(out + first, from + first + checked(at, start) * stride, (last - first) * sizeof(Bits));
      continue;
    }
    for (int64_t i = first; i < last; ++i)
      std::memcpy(out + i, from + i * line_step + checked(at + i, start + i * index_step) * stride, sizeof(Bits));
  }
}

void gather_elements(const Call& call) {
  const detail::ElementwiseLoop loop = detail::gather_loop(call);
  const Selection selection(call);
  const int64_t stride = call.input(0).stride(call.attrs<SelectAttrs>().dim);
  with_bits(call.output().dtype(), [&]<class Bits>() {
    parallel_for(loop.count, grain_for(4), [&](int64_t begin, int64_t end) {
      selection.with_checked([&](auto checked) { gather_range<Bits>(loop, checked, stride, begin, end); });
    });
  });
}

/// A task takes `band` neighbouring lines together, so that it uses whole cache lines. Where that is all the lines of a
/// small matrix, it takes `depth` matrices.
struct Bands : Selection {
  static constexpr int64_t band = 16;
  int64_t depth;

  explicit Bands(const Call& call) : Selection(detail::scatter_selection(call)), depth(depth_for(size, count, inner)) {}

  static int64_t depth_for(int64_t rows, int64_t entries, int64_t columns) {
    return columns <= band ? ceil_div(512, std::max<int64_t>(std::max(rows, entries) * columns, 1)) : 1;
  }

  /// From the shapes alone, since a compiled step asks for scratch before its tensors have memory.
  static detail::BufferedTasks tasks(const Call& call) {
    const auto& attrs = call.attrs<SelectAttrs>();
    const auto [matrices, entries, columns] = around_dim(call.input(1).shape(), attrs.dim);
    const int64_t together = depth_for(attrs.size, entries, columns), lines = together * std::min(band, columns);
    return {ceil_div(matrices, together) * ceil_div(columns, band), 8 * entries * lines,
            attrs.size * lines * sizeof(double)};
  }
};

/// Sums in 64 bits. Unless the index is about as long as a line of the output, it touches only the places that it
/// names.
template <bool is_one_line, class T>
void add_band(const Bands all, const T* source, T* out, int64_t task, void* buffer) {
  using Total = std::conditional_t<std::is_integral_v<T>, int64_t, double>;
  constexpr int64_t band = Bands::band;
  const int64_t inner = is_one_line ? 1 : all.inner, bands = ceil_div(inner, band), outer = task / bands * all.depth;
  const int64_t column = task % bands * band, pitch = std::min(band, inner), width = std::min(band, inner - column);
  const int64_t depth = std::min(all.depth, all.outer - outer);
  auto* totals = static_cast<Total*>(buffer);
  const auto for_each_entry = [&](const auto& visit) {
    for (int64_t matrix = 0; matrix < depth; ++matrix) {
      for (int64_t entry = 0; entry < all.count; ++entry) {
        const int64_t first = ((outer + matrix) * all.count + entry) * inner + column;
        for (int64_t i = 0; i < width; ++i) visit(matrix * all.size + all.checked(first + i), i, first + i);
      }
    }
  };
  const auto move_total = [&](int64_t row, int64_t i, auto... /*entry*/) {
    T& sum = out[(outer * all.size + row) * inner + column + i];
    sum = convert<T>(convert<Total>(sum) + std::exchange(totals[row * pitch + i], 0));
  };
  const bool takes_all = all.size <= 2 * all.count;
  if (takes_all) {
    std::fill_n(totals, depth * all.size * pitch, 0);
  } else {
    for_each_entry([&](int64_t row, int64_t i, int64_t /*at*/) { totals[row * pitch + i] = 0; });
  }
  for_each_entry([&](int64_t row, int64_t i, int64_t at) { totals[row * pitch + i] += convert<Total>(source[at]); });
  if (!takes_all) return for_each_entry(move_total);
  for (int64_t row = 0; row < depth * all.size; ++row) {
    for (int64_t i = 0; i < width; ++i) move_total(row, i);
  }
}

void add_elements(const Call& call) {
  const Bands all(call);
  detail::start_from_input(call);
  with_dtype(call.output().dtype(), [&]<class T>() {
    const T* source = call.in<T>(0);
    T* out = call.out<T>();
    Bands::tasks(call).run(call, [&](int64_t task, void* buffer) {
      (all.inner == 1 ? add_band<true, T> : add_band<false, T>)(all, source, out, task, buffer);
    });
  });
}

std::vector<Sample> picking_samples(bool scatters) {
  const auto sample = [&](const Shape& shape, int dim, int64_t count, DType index_dtype) {
    Shape picked = shape;
    picked[dim] = count;
    const Tensor x = randn(shape, {DType::f64}), index = randint(0, shape[dim], picked, {index_dtype});
    const SelectAttrs attrs{dim, shape[dim]};
    return scatters ? Sample{{randn(picked, {DType::f64}), index, x}, attrs} : Sample{{x, index}, attrs};
  };
  return {sample({2, 3, 2}, 1, 5, DType::i64), sample({3, 7}, 1, 1, DType::i32), sample({2}, 0, 70, DType::i64),
          sample({3, 2}, 0, 0, DType::i64)};
}

TensorList gather_backward(const Backward& b);

const Op& gather_op = define_op({
    .name = "gather",
    .infer = infer_gather,
    .kernels = {{.name = "elements", .strided = true, .run = gather_elements, .may_fuse = true}},
    .keeps = {keep_input(1)},
    .backward = gather_backward,
    .samples = [] { return picking_samples(false); },
    .cost =
        [](const Call& call) { return Cost{static_cast<double>(2 * call.output().nbytes() + call.input(1).nbytes())}; },
});

const Op& scatter_add_op = define_op({
    .name = "scatter_add",
    .infer = [](Call& call) { call.add_output(detail::check_scatter(call), call.input(0).dtype()); },
    .kernels = {{.name = "bands",
                 .scratch = [](const Call& call) { return Bands::tasks(call).scratch_bytes(); },
                 .run = add_elements,
                 .may_fuse = true}},
    .keeps = {keep_input(1, 0)},
    .backward = [](const Backward& b) -> TensorList {
      return {b.needs(0) ? gather_op({b.grad(), b.input(1)}, b.raw_attrs()) : Tensor(), {}, b.grad()};
    },
    .samples = detail::scatter_samples,
});

/// The index without the dimensions at either end along which it is expanded, and how many it lost at the front.
std::pair<Tensor, int> without_expanded_ends(const Tensor& index, int dim) {
  const Shape distinct = detail::distinct_shape(index, dim);
  int first = 0, end = index.rank();
  while (first < dim && distinct[first] == 1) ++first;
  while (end > dim + 1 && distinct[end - 1] == 1) --end;
  return {detail::restrided(index, index.shape().slice(first, end), index.strides().slice(first, end)), first};
}

/// The op `scatter_add` takes each element apart. On a GPU it takes 32 of a line at a time, and rounds after each turn.
/// A sort takes a few launches there, but an expanded index costs it only what one copy does, and `compile` can share
/// it and fuse the sum's terms.
Tensor add_by_index(const Tensor& source, const Tensor& index, const Tensor& x, const SelectAttrs& attrs) {
  const auto [entries, first] = without_expanded_ends(index, attrs.dim);
  const int64_t elements = index.numel(), count = index.size(attrs.dim);
  const bool on_gpu = source.device().is_cuda(), is_expanded = entries.numel() < elements;
  const bool suits_teams = count <= 512 || (count <= 1 << 15 && elements >= 128 * count);
  const bool adds_rows = is_expanded && first + entries.rank() < index.rank();
  const bool sorts = on_gpu ? !suits_teams || (is_expanded && (count > 256 || elements > 1 << 18)) : adds_rows;
  if (sorts && !detail::is_exporting()) return detail::sort_and_add(source, entries, x, {attrs.dim, first, attrs.size});
  if (!on_gpu || count <= 32 || (x.defined() && x.dtype() != source.dtype()) || detail::is_exporting())
    return scatter_add_op({source, index, x}, attrs);
  return scatter_add_op({widened(source), index, widened(x)}, attrs).to(source.dtype());
}

TensorList gather_backward(const Backward& b) {
  return {add_by_index(b.grad(), b.input(1), {}, b.attrs<SelectAttrs>())};
}

Tensor with_a_dimension(const Tensor& x) { return x.rank() == 0 ? x.view({1}) : x; }

/// The corner of `x` that has the index's sizes, in every dimension but `except`.
Tensor corner(std::string_view function, const char* role, const Tensor& x, const Tensor& index, int except) {
  require_in(function, x.rank() == index.rank(), "the index ", index.shape(), " must have as many dimensions as the ",
             role, ' ', x.shape());
  Tensor part = x;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (dim == except || index.shape()[dim] == x.shape()[dim]) continue;
    require_in(function, index.shape()[dim] < x.shape()[dim], "the index ", index.shape(), " is larger than the ", role,
               ' ', x.shape(), " in dimension ", dim);
    part = part.slice(dim, 0, index.shape()[dim]);
  }
  return part;
}

}  // namespace

Shape detail::check_scatter(const Call& call) {
  const Tensor &source = call.input(0), &index = call.input(1);
  const Shape shape = indexed_shape(call);
  require_shape(source, index.shape());
  require(shape.numel() > 0 || index.numel() == 0, "the index ", index.shape(), " points into ", shape,
          ", which is empty");
  if (call.has_input(2)) {
    require_shape(call.input(2), shape);
    require(call.input(2).dtype() == source.dtype(), "the input is ", call.input(2).dtype(), " but the source is ",
            source.dtype());
  }
  return shape;
}

std::vector<Sample> detail::scatter_samples() { return picking_samples(true); }

Tensor detail::scatter_within(std::string_view function, ScatterFunction scatter, const Tensor& x, int64_t dim,
                              const Tensor& index, const Tensor& src) {
  const int place = wrap_dim(function, dim, x.rank());
  if (x.rank() == 0 || index.rank() == 0 || src.rank() == 0) {
    return scatter_within(function, scatter, with_a_dimension(x), place, with_a_dimension(index), with_a_dimension(src))
        .view(x.shape());
  }
  const Tensor reached = corner(function, "input", x, index, place);
  Tensor result = scatter(corner(function, "source", src, index, -1), index, reached, {place, x.shape()[place]});
  // Puts back what a smaller index does not reach.
  Tensor rest = x;
  TensorList borders;
  for (int other = 0; other < x.rank(); ++other) {
    const int64_t size = reached.shape()[other];
    borders.push_back(size < x.shape()[other] ? rest.slice(other, size) : Tensor());
    if (borders.back().defined()) rest = rest.slice(other, 0, size);
  }
  for (int other = x.rank() - 1; other >= 0; --other) {
    if (borders[other].defined()) result = cat({result, borders[other]}, other);
  }
  return result;
}

Tensor gather(const Tensor& x, int64_t dim, const Tensor& index) {
  const int place = wrap_dim("gather", dim, x.rank());
  if (x.rank() == 0 || index.rank() == 0)
    return gather(with_a_dimension(x), place, with_a_dimension(index)).view(index.shape());
  const Tensor table = corner("gather", "input", x, index, place);
  const int64_t count = index.shape()[place];
  // An index that is one line, expanded, selects whole rows.
  const bool is_one_line = index.numel() > count && detail::distinct_shape(index, place).numel() == count;
  if (is_one_line && table.is_contiguous() && !detail::is_exporting())
    return index_select(table, place, without_expanded_ends(index, place).first);
  return gather_op({table, index}, SelectAttrs{place, x.shape()[place]});
}

Tensor scatter_add(const Tensor& x, int64_t dim, const Tensor& index, const Tensor& src) {
  return detail::scatter_within("scatter_add", add_by_index, x, dim, index, src);
}

}  // namespace kiln
