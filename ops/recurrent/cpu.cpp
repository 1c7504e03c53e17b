// The CPU's kernels, which are also the definition. Each row of the batch goes through all its steps alone.
#include "kiln/kernel.h"
#include "recurrent/cell.h"
#include "recurrent/operands.h"

namespace kiln::recurrent {
namespace {

/// `work` has room for a row's h, its c, and its products.
template <class T, class S, class V>
void walk_row(const Problem& p, const Arguments<T, S>& a, int64_t row, V* work) {
  const bool is_lstm = p.is_lstm();
  const int64_t hidden = p.hidden;
  V *h = work, *c = h + hidden, *products = c + hidden;
  for (int64_t unit = 0; unit < hidden; ++unit) {
    h[unit] = convert<V>(a.first_h[row * hidden + unit]);
    c[unit] = is_lstm ? convert<V>(a.first_c[row * hidden + unit]) : 0;
  }
  for (int64_t step = 0; step < p.steps; ++step) {
    for (int64_t line = 0; line < p.gates * hidden; ++line) {
      V total = 0;
#pragma omp simd reduction(+ : total)
      for (int64_t unit = 0; unit < hidden; ++unit) total += convert<V>(a.weight[line * hidden + unit]) * h[unit];
      products[line] = total + (a.bias != nullptr ? convert<V>(a.bias[line]) : 0);
    }
    const int64_t place = a.place(step, row);
    for (int64_t unit = 0; unit < hidden; ++unit) {
      V sums[sum_count] = {};
      for (int gate = 0; gate < p.gates; ++gate) {
        sums[gate] += convert<V>(a.gates[(place * p.gates + gate) * hidden + unit]);
        sums[sum_of_product(is_lstm, gate)] += products[gate * hidden + unit];
      }
      if (a.sums != nullptr) {
        for (int i = 0; i < sum_count; ++i) a.sums[(place * sum_count + i) * hidden + unit] = convert<T>(sums[i]);
        a.h_before[place * hidden + unit] = convert<T>(h[unit]);
        if (is_lstm) a.c_before[place * hidden + unit] = convert<S>(c[unit]);
      }
      if (a.is_within == nullptr || a.is_within[place] != 0) {
        const State<V> next = next_state<V>(is_lstm, sums, {h[unit], c[unit]});
        h[unit] = next.h;
        c[unit] = next.c;
      }
      a.outputs[place * hidden + unit] = convert<S>(h[unit]);
    }
  }
  for (int64_t unit = 0; unit < hidden; ++unit) {
    a.last_h[row * hidden + unit] = convert<S>(h[unit]);
    if (is_lstm) a.last_c[row * hidden + unit] = convert<S>(c[unit]);
  }
}

/// Likewise, for their gradients.
template <class T, class S, class V>
void walk_row_back(const Problem& p, const Arguments<T, S>& a, int64_t row, V* work) {
  const bool is_lstm = p.is_lstm();
  const int64_t hidden = p.hidden;
  V *dh = work, *dc = dh + hidden, *dproducts = dc + hidden;
  for (int64_t unit = 0; unit < hidden; ++unit) {
    dh[unit] = a.last_h != nullptr ? convert<V>(a.last_h[row * hidden + unit]) : 0;
    dc[unit] = a.last_c != nullptr ? convert<V>(a.last_c[row * hidden + unit]) : 0;
  }
  for (int64_t step = 0; step < p.steps; ++step) {
    const int64_t place = a.place(step, row);
    for (int64_t unit = 0; unit < hidden; ++unit) {
      const int64_t at = place * hidden + unit;
      dh[unit] += convert<V>(a.outputs[at]);
      V sums[sum_count], dsums[sum_count] = {};
      for (int i = 0; i < sum_count; ++i) sums[i] = convert<V>(a.sums[(place * sum_count + i) * hidden + unit]);
      if (a.is_within == nullptr || a.is_within[place] != 0) {
        const V memory = is_lstm ? convert<V>(a.c_before[at]) : convert<V>(a.h_before[at]);
        const State<V> before = step_back<V>(is_lstm, slopes_of(is_lstm, sums, memory), {dh[unit], dc[unit]}, dsums);
        dh[unit] = before.h;
        dc[unit] = before.c;
      }
      for (int gate = 0; gate < p.gates; ++gate) {
        const int64_t line = gate * hidden + unit, to = place * p.gates * hidden + line;
        dproducts[line] = dsums[sum_of_product(is_lstm, gate)];
        a.gates[to] = convert<T>(dsums[gate]);
        if (!is_lstm) a.products[to] = convert<T>(dproducts[line]);
      }
    }
    for (int64_t line = 0; line < p.gates * hidden; ++line) {
      const V factor = dproducts[line];
#pragma omp simd
      for (int64_t unit = 0; unit < hidden; ++unit) dh[unit] += convert<V>(a.weight[line * hidden + unit]) * factor;
    }
  }
  for (int64_t unit = 0; unit < hidden; ++unit) {
    a.first_h[row * hidden + unit] = convert<S>(dh[unit]);
    if (is_lstm) a.first_c[row * hidden + unit] = convert<S>(dc[unit]);
  }
}

int64_t work_of_row(const Problem& p) { return (2 + p.gates) * p.hidden; }

/// About what a row's step costs, in multiplications.
int64_t row_step_cost(const Problem& p) { return p.gates * p.hidden * (p.hidden + 64); }

template <class T, class S>
void walk_rows(const Call& call, const Problem& p) {
  const Arguments<T, S> a = arguments_of<T, S>(call, p);
  parallel_for(p.batch, grain_for(p.steps * row_step_cost(p)), [&](int64_t begin, int64_t end) {
    Compute<T>* work = call.scratch<Compute<T>>() + begin * work_of_row(p);
    for (int64_t row = begin; row < end; ++row) p.is_grad ? walk_row_back(p, a, row, work) : walk_row(p, a, row, work);
  });
}

Kernel rows_kernel(bool is_grad) {
  const auto scratch = [is_grad](const Call& call) {
    const Problem p = problem_of(call, is_grad);
    return p.batch * work_of_row(p) * size_of(compute_dtype(p.dtype));
  };
  const auto run = [is_grad](const Call& call) {
    const Problem p = problem_of(call, is_grad);
    with_floating(p.dtype, [&]<class T>() {
      p.state_dtype == p.dtype ? walk_rows<T, T>(call, p) : walk_rows<T, Compute<T>>(call, p);
    });
  };
  return {.name = "rows", .scratch = scratch, .run = run};
}

const Kernel& steps_on_cpu = add_kernel("recurrent_steps", rows_kernel(false));
const Kernel& steps_grad_on_cpu = add_kernel("recurrent_steps_grad", rows_kernel(true));

}  // namespace

// Other ops do the arithmetic several times as fast, so this wins only while their calls are most of their time.
bool suits_cpu(const Problem& problem) { return problem.batch * row_step_cost(problem) <= 1 << 15; }

}  // namespace kiln::recurrent
