// A backward pass. `find_entries` lists the tape entries that the outputs came from, the newest first. `run_node` then
// gives each one's backward rule the gradients of its outputs, and `send` adds what the rule returns to the gradients
// of its inputs. In that order, all of a tensor's gradient has arrived before it is used. A leaf is a tensor that no
// recorded op made, such as a weight, and there the gradients stay.
//
// Start at `run_backward`, at the end. Hooks, the tracer and `RuleCompiler` can wait for a second reading.
#include "backward_pass.h"

#include <algorithm>
#include <queue>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "kiln/autocast.h"
#include "kiln/detail/grad_hooks.h"
#include "kiln/detail/observer.h"
#include "kiln/detail/tape_entry.h"
#include "kiln/detail/tensor_access.h"
#include "kiln/detail/trace.h"
#include "kiln/grad_mode.h"
#include "kiln/kernel/require.h"

namespace kiln::detail {
namespace {

void add_to(Tensor& total, Tensor gradient) {
  total = total.defined() ? add_op()({total, gradient}) : std::move(gradient);
}

Tensor starting_gradient(const char* caller, const Tensor& output, const Tensor& upstream) {
  require_in(caller, output.requires_grad(), "the tensor ", output.shape(),
             " does not require a gradient: it depends on no tensor that does, or was made under NoGrad, or "
             "by a compiled step that ran its backward pass itself");
  if (!upstream.defined()) {
    require_in(caller, output.numel() == 1, "needs an upstream gradient for a tensor of shape ", output.shape(),
               ", which is not one number");
    return empty(output.shape(), output.options()).fill_(1);
  }
  require_in(caller, upstream.shape() == output.shape() && upstream.device() == output.device(), "the tensor is ",
             output.shape(), " on ", output.device(), " but its upstream gradient is ", upstream.shape(), " on ",
             upstream.device());
  return upstream.to(output.dtype());
}

class BackwardPass {
 public:
  BackwardPass(const TensorList& outputs, const TensorList* inputs) : all_leaves_(inputs == nullptr) {
    for (const Tensor& output : outputs) roots_.push_back(Edge::to(output));
    find_entries();
    if (inputs != nullptr) want(*inputs);
    // An entry's inputs come before it, so one sweep from the first finds those that lead to something wanted.
    for (auto node = nodes_.rbegin(); node != nodes_.rend(); ++node) {
      for (size_t i = 0; i < node->edges().size() && !node->runs; ++i) node->runs = is_needed(*node, i);
      if (node->runs) claim_hooked_leaves(*node);
    }
  }

  void start(size_t output, Tensor gradient) { send(roots_[output], targets_[output], std::move(gradient)); }

  void run(bool retain) {
    for (size_t next = 0; next < nodes_.size();) {
      if (RuleCompiler* const compiler = compiler_of(nodes_[next])) {
        compiler->run([&] {
          do run_node(nodes_[next++], retain);
          while (next < nodes_.size() && !nodes_[next - 1].completes_leaves && compiler_of(nodes_[next]) == compiler);
        });
      } else {
        run_node(nodes_[next++], retain);
      }
      if (!nodes_[next - 1].completes_leaves) continue;
      for (const Tensor& leaf : completed_by_.at(&nodes_[next - 1])) run_leaf_hooks(leaf);
    }
    for (const Edge& root : roots_) {
      if (!retain && root.entry != nullptr) root.entry->mark_spent();
    }
    // What is left: an output that is a leaf itself, and a leaf that got its first hook during the pass.
    for (const Gradient& gradient : found_) {
      if (impl_of(gradient.of).hooks != nullptr && !claimed_.contains(&impl_of(gradient.of)))
        run_leaf_hooks(gradient.of);
    }
  }

  std::vector<Gradient> take_leaves() { return std::move(found_); }

  Tensor gradient_of(const Tensor& input) {
    if (input.is_leaf()) return found_[slot_of_leaf(input)].value;
    const auto grads = wanted_grads_.find(impl_of(input).entry.get());
    return grads == wanted_grads_.end() ? Tensor() : grads->second[impl_of(input).output_index];
  }

 private:
  struct Node {
    const std::shared_ptr<TapeEntry>* entry;  // in an edge that leads to it, which `roots_` keeps alive
    size_t first_target, first_grad;          // where those of its inputs and of its outputs begin
    bool wanted = false;                      // the caller asked for the gradient of one of its outputs
    bool runs = false;                        // its rule leads to something wanted
    bool completes_leaves = false;            // it is the last to send a gradient to some leaf with hooks

    const RecycledVector<Edge>& edges() const { return (*entry)->edges(); }
  };

  /// Takes the entries in falling order of their numbers. All the edges to one entry then come together.
  void find_entries() {
    struct Arrival {
      uint64_t number;
      const Edge* edge;
      size_t target;

      bool operator<(const Arrival& other) const { return number < other.number; }
    };
    std::priority_queue<Arrival> arrivals;
    const auto follow = [&](std::span<const Edge> edges) {
      for (const Edge& edge : edges) {
        if (edge.entry != nullptr) arrivals.push({edge.entry->number(), &edge, targets_.size()});
        targets_.push_back(0);
      }
    };
    follow(roots_);
    size_t grad_count = 0;
    while (!arrivals.empty()) {
      const std::shared_ptr<TapeEntry>& entry = arrivals.top().edge->entry;
      const size_t target = arrivals.top().target;
      arrivals.pop();
      if (nodes_.empty() || *nodes_.back().entry != entry) {
        nodes_.push_back({&entry, targets_.size(), grad_count});
        grad_count += entry->output_count();
        follow(entry->edges());
      }
      targets_[target] = nodes_.size() - 1;
    }
    grads_.resize(grad_count);
  }

  /// Null unless a compiled function made the entry. Hooks and custom gradients run on their own, as they may read
  /// values.
  RuleCompiler* compiler_of(const Node& node) const {
    const TapeEntry& entry = **node.entry;
    if (tracer_ != nullptr || entry.rule_compiler() == nullptr || entry.has_own_rules()) return nullptr;
    for (size_t i = 0; i < entry.output_count(); ++i) {
      if (entry.hooks(i) != nullptr) return nullptr;
    }
    return entry.rule_compiler();
  }

  void send(const Edge& edge, size_t target, Tensor gradient) {
    if (edge.entry != nullptr) {
      add_to(grads_[nodes_[target].first_grad + edge.output], std::move(gradient));
    } else if (is_needed(edge.leaf)) {
      add_to(found_[slot_of_leaf(edge.leaf)].value, std::move(gradient));
    }
  }

  /// Called from the first entry to the last, so each leaf goes to the one whose rule runs last.
  void claim_hooked_leaves(Node& node) {
    for (const Edge& edge : node.edges()) {
      if (!edge.leaf.defined() || impl_of(edge.leaf).hooks == nullptr) continue;
      if (!claimed_.insert(&impl_of(edge.leaf)).second) continue;
      completed_by_[&node].push_back(edge.leaf);
      node.completes_leaves = true;
    }
  }

  void run_leaf_hooks(const Tensor& leaf) {
    const auto slot = slots_.find(&impl_of(leaf));
    if (slot == slots_.end()) return;
    Tensor& gradient = found_[slot->second].value;
    gradient = run_hooks(hooks_of(impl_of(leaf)), gradient);
  }

  void run_node(const Node& node, bool retain) {
    TapeEntry& entry = **node.entry;
    const std::span grads(&grads_[node.first_grad], entry.output_count());
    arrived_.assign(std::make_move_iterator(grads.begin()), std::make_move_iterator(grads.end()));
    if (!(node.wanted || node.runs) || std::ranges::none_of(arrived_, &Tensor::defined)) return;
    for (size_t i = 0; i < arrived_.size(); ++i) {
      if (const GradHooks* hooks = entry.hooks(i)) arrived_[i] = run_hooks(hooks, std::move(arrived_[i]));
    }
    if (node.wanted) wanted_grads_[&entry] = arrived_;
    if (!node.runs) return;
    needed_.resize(node.edges().size());
    for (size_t i = 0; i < needed_.size(); ++i) needed_[i] = is_needed(node, i);
    if (tracer_ != nullptr && tracer_->is_fixed() && entry.rule_compiler() != tracer_->rule_compiler().get()) {
      fail_in(entry.op().name(),
              "ran before the compiled step, which is fixed, so its backward pass cannot reach it. Compute it inside "
              "the step, detach its result, or compile without `fixed`");
    }
    TensorList results = TapeEntry::apply(*node.entry, arrived_, needed_);
    if (!retain) entry.release();
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].defined()) send(node.edges()[i], targets_[node.first_target + i], std::move(results[i]));
    }
  }

  void want(const TensorList& inputs) {
    for (const Tensor& input : inputs) {
      if (input.is_leaf()) {
        slot_of_leaf(input);
        continue;
      }
      const std::shared_ptr<TapeEntry>& entry = impl_of(input).entry;
      const auto is_later = [&](const Node& node) { return (*node.entry)->number() > entry->number(); };
      const auto node = std::ranges::partition_point(nodes_, is_later);
      if (node != nodes_.end() && *node->entry == entry) node->wanted = true;
    }
  }

  bool is_needed(const Tensor& leaf) const {
    return leaf.defined() && (all_leaves_ ? leaf.requires_grad() : slots_.contains(&impl_of(leaf)));
  }

  bool is_needed(const Node& node, size_t input) const {
    const Edge& edge = node.edges()[input];
    if (edge.entry == nullptr) return is_needed(edge.leaf);
    const Node& target = nodes_[targets_[node.first_target + input]];
    return target.wanted || target.runs;
  }

  size_t slot_of_leaf(const Tensor& leaf) {
    const auto [place, is_new] = slots_.try_emplace(&impl_of(leaf), found_.size());
    if (is_new) found_.push_back({leaf, {}});
    return place->second;
  }

  bool all_leaves_;
  const Tracer* tracer_ = current_tracer();
  std::vector<Edge> roots_;
  std::vector<Node> nodes_;      // from the last entry to the first
  std::vector<size_t> targets_;  // for each root, then each node's inputs: the node that its edge leads to, if any
  TensorList grads_;             // for each node's outputs
  TensorList arrived_;           // those of the node that is running
  std::vector<bool> needed_;     // and which of its inputs' are needed
  std::unordered_map<const TensorImpl*, size_t> slots_;
  std::vector<Gradient> found_;
  // The leaves with hooks, by the node after which no rule sends them a gradient, and all together.
  std::unordered_map<const Node*, TensorList> completed_by_;
  std::unordered_set<const TensorImpl*> claimed_;
  std::unordered_map<const TapeEntry*, TensorList> wanted_grads_;
};

}  // namespace

const Op& add_op() {
  static const Op& op = find_op("add");
  return op;
}

std::vector<Gradient> run_backward(const char* caller, const TensorList& outputs, const TensorList& upstream,
                                   const TensorList* inputs, const BackwardOptions& options) {
  const GradMode mode(options.create_graph);
  const Autocast off(std::nullopt);  // a rule works in the dtypes that its op ran in
  const PhaseScope phase(Phase::backward);
  BackwardPass pass(outputs, inputs);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (Tracer* tracer = fixed_tracer()) tracer->observe(outputs[i]);  // for its hooks: no op may have used it
    pass.start(i, starting_gradient(caller, outputs[i], i < upstream.size() ? upstream[i] : Tensor()));
  }
  pass.run(options.retain_graph || options.create_graph);
  if (inputs == nullptr) return pass.take_leaves();
  std::vector<Gradient> gradients;
  for (const Tensor& input : *inputs) gradients.push_back({input, pass.gradient_of(input)});
  return gradients;
}

}  // namespace kiln::detail
