#include <cmath>
#include <numeric>

#include "problems/problem.h"

namespace bench {
namespace {

using Values = std::vector<double>;

/// Causal attention of one head in f64: the output, and the gradients of query, key and value.
std::vector<Values> by_loops(const Values& query, const Values& key, const Values& value, const Values& dout,
                             size_t size, size_t window) {
  const auto dot = [&](const Values& a, size_t i, const Values& b, size_t j) {
    return std::inner_product(&a[i * size], &a[i * size] + size, &b[j * size], 0.0);
  };
  const auto add = [&](Values& to, size_t i, double factor, const Values& from, size_t j) {
    for (size_t c = 0; c < size; ++c) to[i * size + c] += factor * from[j * size + c];
  };
  const double scale = 1 / std::sqrt(static_cast<double>(size));
  Values out(query.size()), dquery = out, dkey = out, dvalue = out;
  for (size_t i = 0; i < query.size() / size; ++i) {
    const size_t first = i < window ? 0 : i + 1 - window;
    Values powers(i + 1);
    for (size_t j = first; j <= i; ++j) powers[j] = std::exp(scale * dot(query, i, key, j));
    const double total = std::reduce(powers.begin(), powers.end());
    for (size_t j = first; j <= i; ++j) add(out, i, powers[j] / total, value, j);
    const double out_dot = dot(dout, i, out, i);
    for (size_t j = first; j <= i; ++j) {
      const double slope = scale * powers[j] / total * (dot(dout, i, value, j) - out_dot);
      add(dquery, i, slope, key, j);
      add(dkey, j, slope, query, i);
      add(dvalue, j, powers[j] / total, dout, i);
    }
  }
  return {out, dquery, dkey, dvalue};
}

/// Checks the whole of the last head.
void check(const TensorList& x, const Tensor& dout, const TensorList& results, int64_t window) {
  const auto head = [](const Tensor& all) { return all.detach()[-1][-1].to_vector<double>(); };
  const std::vector<Values> wanted = by_loops(head(x[0]), head(x[1]), head(x[2]), head(dout), dout.size(3), window);
  for (size_t which = 0; which < wanted.size(); ++which) {
    const Values found = head(results[which]);
    for (size_t i = 0; i < found.size(); ++i) {
      expect_near(which == 0 ? "the output" : "a gradient", static_cast<int64_t>(i), found[i], wanted[which][i],
                  tolerance_of(dout.dtype()) * (1 + std::abs(wanted[which][i])));
    }
  }
}

}  // namespace

Problem attention_problem(const Case& source, Device device) {
  const int64_t batch = source.integer("batch"), heads = source.integer("heads");
  const int64_t length = source.integer("length"), size = source.integer("size"),
                window = source.integer("window", length);
  const TensorOptions options{source.dtype(), device};
  const auto make_instance = [=] {
    const Tensor views = randn({batch, length, 3, heads, size}, options).permute({2, 0, 3, 1, 4});
    const TensorList x = {views[0].requires_grad_(), views[1].requires_grad_(), views[2].requires_grad_()};
    const Tensor dout = randn({batch, length, heads, size}, options).transpose(1, 2);
    const auto call = [=] {
      const Tensor out = scaled_dot_product_attention(x[0], x[1], x[2], {.is_causal = true, .window = window});
      const TensorList grads = grad(out, x, {.grad_outputs = {dout}});
      return TensorList{out.detach(), grads[0], grads[1], grads[2]};
    };
    return Instance{call, [=](const TensorList& results) { check(x, dout, results, window); }};
  };
  // Forward reads three tensors and writes one, in two products. Backward reads five and writes three, in five.
  // The matrix units beat a GPU's measured ceiling, so there only memory sets the floor.
  const Shape shape{batch, heads, length, size};
  const double bytes = bytes_of(shape, source.dtype());
  return {.bytes = 12 * bytes,
          .operations =
              device.is_cpu() ? 7 * static_cast<double>(batch * heads * size * window * (2 * length - window + 1)) : 0,
          .footprint = 8 * bytes,
          .make_instance = make_instance};
}

}  // namespace bench
