// The fused op on the CPU. A block of positions goes through one node after another, each by its own op's loop, and
// stays in the cache meanwhile.
#include <algorithm>
#include <memory>

#include "fusion.h"
#include "kiln/detail/cpu_rows.h"
#include "kiln/detail/kernel_tools.h"

namespace kiln::detail {
namespace {

using Node = Formula::Node;
using Walk = std::vector<Formula::Axis>;

constexpr int64_t block_size = 1024;

/// Calls `body(done, offset, length)` for each stretch of the innermost axis among `count` positions from `first` on.
template <class Body>
void for_each_run(const Walk& walk, int64_t first, int64_t count, const Body& body) {
  int64_t place[max_rank] = {}, offset = 0;
  for (size_t axis = 0; axis < walk.size(); first /= walk[axis++].size) {
    place[axis] = first % walk[axis].size;
    offset += place[axis] * walk[axis].stride;
  }
  for (int64_t done = 0; done < count;) {
    const int64_t length = std::min(count - done, walk[0].size - place[0]);
    body(done, offset, length);
    done += length;
    place[0] += length;
    offset += length * walk[0].stride;
    for (size_t axis = 0; axis + 1 < walk.size() && place[axis] == walk[axis].size; ++axis) {
      offset += walk[axis + 1].stride - place[axis] * walk[axis].stride;
      place[axis] = 0;
      ++place[axis + 1];
    }
  }
}

template <class T>
void move_run(T* to, int64_t to_stride, const T* from, int64_t from_stride, int64_t count) {
  if (to_stride == 1 && from_stride == 1) {
    if (to != from) copy_row(to, from, count);
  } else if (to_stride == 1 && from_stride == 0) {
    std::fill_n(to, count, *from);
  } else {
#pragma GCC unroll 1
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
  }
}

/// One thread's buffers and loops for a formula.
class BlockRunner {
 public:
  BlockRunner(const Formula& formula, const Tensor* inputs)
      : formula_(formula),
        room_(std::min(block_size, formula.count)),
        buffers_(std::make_unique_for_overwrite<double[]>(formula.nodes.size() * room_)),
        states_(formula.nodes.size()) {
    for (size_t i = 0; i < states_.size(); ++i) {
      const Node& node = formula.nodes[i];
      states_[i].values = buffers_.get() + i * room_;
      if (node.kind == Node::Kind::functor) {
        states_[i].run = functor_for(node.op).run;
      } else if (const Tensor& input = *inputs++; input.defined()) {
        states_[i].input = input.raw_data();
      }
    }
    stored_ = inputs;
    ends_in_output_ = ends_in_output(formula, stored_);
    loop_.rank = 1;
    loop_.out.strides[0] = 1;
  }

  /// Runs these of the first `period` positions, and the same in each later period.
  void run(int64_t first, int64_t count, int64_t period) {
    for (int64_t start = first; start < formula_.count; start += period) {
      const int64_t length = std::min(count, formula_.count - start);
      run_once(start, length);
      if (formula_.fold) fold(formula_.fold->node, first, length, start == first);
    }
  }

 private:
  struct State {
    void* values = nullptr;  // of this block, in the node's dtype
    void* input = nullptr;
    void (*run)(const ElementwiseLoop&) = nullptr;
  };

  /// Whether the last node can write straight to the only output. An earlier one could overwrite an input too soon.
  static bool ends_in_output(const Formula& formula, const Tensor* stored) {
    if (formula.stores.size() != 1) return false;
    const Formula::Store& store = formula.stores[0];
    const Node& last = formula.nodes.back();
    return store.node + 1 == std::ssize(formula.nodes) && store.array.is_flat() && last.kind != Node::Kind::load &&
           last.dtype == stored->dtype();
  }

  void run_once(int64_t first, int64_t count) {
    if (ends_in_output_)
      states_.back().values = static_cast<std::byte*>(stored_->raw_data()) + first * size_of(stored_->dtype());
    for (size_t i = 0; i < states_.size(); ++i) {
      const Node& node = formula_.nodes[i];
      if (node.kind == Node::Kind::load) load(node, states_[i], first, count);
      if (node.kind == Node::Kind::functor) apply(node, states_[i], count);
      if (node.kind == Node::Kind::dropout) drop(node, states_[i], first, count);
    }
    for (size_t i = 0; i < formula_.stores.size(); ++i) store(formula_.stores[i], stored_[i], first, count);
  }

  static void load(const Node& node, State& state, int64_t first, int64_t count) {
    with_dtype(node.dtype, [&]<class T>() {
      T* const from = static_cast<T*>(state.input);
      if (node.array.is_flat()) {
        state.values = from + first;
        return;
      }
      for_each_run(node.array.walk, first, count, [&](int64_t done, int64_t offset, int64_t length) {
        move_run(static_cast<T*>(state.values) + done, 1, from + offset, node.array.walk[0].stride, length);
      });
    });
  }

  void apply(const Node& node, const State& state, int64_t count) {
    loop_.arity = static_cast<int>(node.operands.size());
    loop_.count = loop_.sizes[0] = count;
    loop_.compute = node.compute;
    loop_.out.data = state.values;
    loop_.out.dtype = node.dtype;
    for (int i = 0; i < loop_.arity; ++i) {
      const int operand = node.operands[i];
      loop_.numbers[i] = node.numbers[i];
      loop_.in[i] = {};
      if (operand != Node::number) loop_.in[i] = {states_[operand].values, formula_.nodes[operand].dtype, {1}};
    }
    state.run(loop_);
  }

  void drop(const Node& node, const State& state, int64_t first, int64_t count) const {
    drop_on_cpu(node.dtype, state.values, states_[node.operands[0]].values, first, count, node.dropout,
                static_cast<const int64_t*>(state.input));
  }

  void store(const Formula::Store& what, const Tensor& tensor, int64_t first, int64_t count) const {
    with_dtype(tensor.dtype(), [&]<class T>() {
      T* const to = tensor.data<T>();
      const T* const from = static_cast<const T*>(states_[what.node].values);
      for_each_run(what.array.walk, first, count, [&](int64_t done, int64_t offset, int64_t length) {
        move_run(to + offset, what.array.walk[0].stride, from + done, 1, length);
      });
    });
  }

  void fold(int node, int64_t first, int64_t count, bool starts) const {
    with_floating(formula_.nodes[node].dtype, [&]<class T>() {
      Compute<T>* const sums = stored_[formula_.stores.size()].data<Compute<T>>() + first;
      const T* const terms = static_cast<const T*>(states_[node].values);
      if (starts) std::fill_n(sums, count, 0);
      with_vectors_for<T>([=](auto /*bytes*/) {
        for (int64_t i = 0; i < count; ++i) sums[i] += convert<Compute<T>>(terms[i]);
      });
    });
  }

  const Formula& formula_;
  int64_t room_;
  std::unique_ptr<double[]> buffers_;
  std::vector<State> states_;
  const Tensor* stored_ = nullptr;
  bool ends_in_output_ = false;
  ElementwiseLoop loop_;
};

}  // namespace

void run_fused_on_cpu(const Call& call) {
  const Tensor* inputs = call.inputs().data();
  for (const Formula& formula : call.attrs<FusedAttrs>().fusion->formulas) {
    const int64_t grain = grain_for(block_size * std::ssize(formula.nodes) / 2);
    const int64_t period = formula.fold ? formula.fold->parts.numel() : formula.count;
    parallel_for(ceil_div(period, block_size), grain, [&](int64_t begin, int64_t end) {
      BlockRunner runner(formula, inputs);
      for (int64_t first = begin * block_size; first < end * block_size; first += block_size)
        runner.run(first, std::min(block_size, period - first), period);
    });
    const auto has_input = [](const Node& node) { return node.kind != Node::Kind::functor; };
    inputs += std::ranges::count_if(formula.nodes, has_input) + std::ssize(formula.stores) + (formula.fold ? 1 : 0);
  }
}

}  // namespace kiln::detail
