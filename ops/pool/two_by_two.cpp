#include <algorithm>
#include <array>

#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/independent_iterations.h"
#include "pool/geometry.h"

// Rows of small images are too short for vector loops. So the upper and the lower rows of a batch of windows are laid
// end to end in two buffers, and one long loop runs over those.
namespace kiln::detail {
namespace {

constexpr int64_t batch_size = 128;

template <class T>
struct RowBuffers {
  std::array<T, 2 * batch_size> upper, lower;
};

/// Calls `body(first window, windows)` for batches that cover `total` windows.
template <class Body>
void for_each_batch(int64_t total, const Body& body) {
  parallel_for(ceil_div(total, batch_size), grain_for(4 * batch_size), [&](int64_t begin, int64_t end) {
    for (int64_t first = begin * batch_size; first < end * batch_size; first += batch_size) {
      body(first, std::min(batch_size, total - first));
    }
  });
}

/// Cuts a batch where rows end, and calls `body(offset of the upper row in the image, offset in a buffer, elements)`.
template <class Body>
void for_each_piece(const PoolAttrs& attrs, int64_t first, int64_t windows, const Body& body) {
  const PoolAxis rows = attrs.rows, columns = attrs.columns;
  const int64_t line = first / columns.output;
  int64_t plane = line / rows.output, row = line % rows.output, column = first % columns.output;
  for (int64_t done = 0; done < windows; column = 0) {
    const int64_t count = std::min(windows - done, columns.output - column);
    body((plane * rows.input + 2 * row) * columns.input + 2 * column, 2 * done, 2 * count);
    done += count;
    if (++row == rows.output) row = 0, ++plane;
  }
}

template <class T>
void find_maxima(const RowBuffers<T>& rows, int64_t windows, T* out, uint8_t* positions) {
  const auto wide = [](T value) { return convert<Compute<T>>(value); };
  KILN_INDEPENDENT_ITERATIONS
  for (int64_t i = 0; i < windows; ++i) {
    out[i] = convert<T>(max_of_four(wide(rows.upper[2 * i]), wide(rows.upper[2 * i + 1]), wide(rows.lower[2 * i]),
                                    wide(rows.lower[2 * i + 1]), positions[i]));
  }
}

template <class T>
void forward(const Call& call) {
  const auto& attrs = call.attrs<PoolAttrs>();
  const T* x = call.in<T>(0);
  T* out = call.out<T>();
  auto* positions = call.out<uint8_t>(1);
  for_each_batch(call.output().numel(), [&](int64_t first, int64_t windows) {
    RowBuffers<T> rows;
    for_each_piece(attrs, first, windows, [&](int64_t in_image, int64_t in_buffer, int64_t count) {
      copy_row(&rows.upper[in_buffer], x + in_image, count);
      copy_row(&rows.lower[in_buffer], x + in_image + attrs.columns.input, count);
    });
    with_vectors_for<T>([&](auto /*bytes*/) { find_maxima(rows, windows, out + first, positions + first); });
  });
}

/// The gradient only moves, so `T` is an unsigned integer, and a mask takes the place of a branch.
template <class T>
void spread(const T* grad, const uint8_t* positions, int64_t windows, RowBuffers<T>& rows) {
  KILN_INDEPENDENT_ITERATIONS
  for (int64_t i = 0; i < windows; ++i) {
    const auto share_of = [value = grad[i], winner = T{positions[i]}](T tap) {
      return static_cast<T>(value & -static_cast<T>(winner == tap));
    };
    rows.upper[2 * i] = share_of(0);
    rows.upper[2 * i + 1] = share_of(1);
    rows.lower[2 * i] = share_of(2);
    rows.lower[2 * i + 1] = share_of(3);
  }
}

template <class T>
void backward(const Call& call) {
  const auto& attrs = call.attrs<PoolAttrs>();
  const auto* grad = static_cast<const T*>(call.input(0).raw_data());
  const auto* positions = call.in<uint8_t>(1);
  auto* out = static_cast<T*>(call.output().raw_data());
  if (attrs.rows.input % 2 != 0 || attrs.columns.input % 2 != 0) {  // the last row or column is in no window
    parallel_for(call.output().numel(), parallel_grain,
                 [&](int64_t begin, int64_t end) { std::fill(out + begin, out + end, T{}); });
  }
  for_each_batch(call.input(0).numel(), [&](int64_t first, int64_t windows) {
    RowBuffers<T> rows;
    using Like = std::conditional_t<sizeof(T) == sizeof(float), float, T>;
    with_vectors_for<Like>([&](auto /*bytes*/) { spread(grad + first, positions + first, windows, rows); });
    for_each_piece(attrs, first, windows, [&](int64_t in_image, int64_t in_buffer, int64_t count) {
      copy_row(out + in_image, &rows.upper[in_buffer], count);
      copy_row(out + in_image + attrs.columns.input, &rows.lower[in_buffer], count);
    });
  });
}

Kernel two_by_two(void (*run)(const Call&)) {
  return {.name = "2x2", .priority = 2, .strided = true, .accepts = is_contiguous_2x2, .run = run};
}

void run_forward(const Call& call) {
  with_floating(call.input(0).dtype(), [&]<class T>() { forward<T>(call); });
}

void run_backward(const Call& call) {
  with_bits(call.input(0).dtype(), [&]<class T>() { backward<T>(call); });
}

const Kernel& forward_2x2 = add_kernel("max_pool2d", two_by_two(run_forward));
const Kernel& grad_2x2 = add_kernel("max_pool2d_grad", two_by_two(run_backward));

}  // namespace
}  // namespace kiln::detail
