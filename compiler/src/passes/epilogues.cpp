// Which work a hand-written kernel does on the way. Its op's `EpilogueHost` says whether that pays.
#include <algorithm>

#include "../formula/epilogue.h"
#include "formulas.h"
#include "kiln/ops/factory.h"
#include "links.h"

namespace kiln::detail {
namespace {

/// Has a CPU's kernel write its output where the formula will store a result, which saves that memory and its traffic.
void work_in_place(Host& host, Formula& formula, Formula::Node& given) {
  for (const Formula::Store& store : formula.stores) {
    const Tensor& result = store.array.tensor;
    int uses = 0;
    Formula::for_each_array(formula, [&](const Formula::Array& array) {
      uses += array.tensor.defined() && shares_storage(array.tensor, result) ? 1 : 0;
    });
    if (uses > 1 || result.dtype() != given.dtype || store.array.strides != given.array.strides) continue;
    if (storage_of(result).bytes() != host.call.output().nbytes()) continue;
    given.array.tensor = result;
    Tensor& output = CallAccess::outputs(host.call)[0];
    output = make_tensor(impl_of(output), impl_of(result).storage);
    return;
  }
}

/// Replaces the steps by the host with this epilogue, if that pays.
bool try_to_host(Rewriter& rewriter, Formulas& formulas, const std::vector<int>& steps, Candidate candidate,
                 Formula formula, bool is_output_needed) {
  Host& host = candidate.host;
  const int gates = host.count_gates(formula);
  if (gates > 1 && !candidate.offer->plan_gated) return false;
  for (int i = 0; i < std::ssize(formula.nodes); ++i) {
    Formula::Node& node = formula.nodes[i];
    if (!host.gives(node) || std::ranges::count(formula.stores, node.array, &Formula::Store::array) > 0) continue;
    if (formula.device.is_cuda() && is_output_needed) formula.stores.push_back({node.array, i});
    if (formula.device.is_cpu() && !is_output_needed) work_in_place(host, formula, node);
  }
  std::optional<EpiloguePlan> plan = gates > 1 ? candidate.offer->plan_gated(host.call, host.savings, gates)
                                               : candidate.offer->plan(host.call, host.savings);
  if (!plan) return false;
  host.plan = std::move(*plan);
  return rewriter.replace(steps, [&] { formulas.call({std::move(formula)}, std::make_shared<Host>(std::move(host))); });
}

/// The elements that a tensor has for one entry of dimension `kept`, whatever their order.
std::vector<std::pair<int64_t, int64_t>> runs_beside(const Tensor& tensor, int kept) {
  std::vector<std::pair<int64_t, int64_t>> runs;  // strides and sizes
  const Shape order = memory_order(tensor);
  for (int i = order.rank() - 1; i >= 0; --i) {
    const int64_t stride = tensor.strides()[order[i]], size = tensor.shape()[order[i]];
    if (order[i] == kept || size == 1) continue;
    if (runs.empty() || stride != runs.back().first * runs.back().second) runs.emplace_back(stride, 1);
    runs.back().second *= size;
  }
  return runs;
}

/// Whether the call of `sum` adds up all dimensions of `summed` but `kept`, through any view.
bool is_side_sum(const Link& sum, const Tensor& summed, int kept) {
  const Tensor &x = sum->input(0), &result = sum->output();
  if (x.dtype() != summed.dtype() || impl_of(x).offset != impl_of(summed).offset) return false;
  if (result.dtype() != x.dtype() || !result.is_contiguous() || result.numel() != summed.size(kept)) return false;
  int own = -1;
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (x.size(dim) == 1 || has_dim(sum->attrs<ReduceAttrs>().reduced, dim)) continue;
    if (x.size(dim) != summed.size(kept) || x.strides()[dim] != summed.strides()[kept]) return false;
    own = dim;
  }
  return runs_beside(x, own) == runs_beside(summed, kept);
}

/// The cast to f32 that alone reads a bf16 sum. An f16 sum stays, since its overflow tells a loss scaler to skip a
/// step.
Link widening_of(const Rewriter& rewriter, const Link& sum) {
  if (sum->output().dtype() != DType::bf16) return {};
  const Link cast = link_at(rewriter, rewriter.only_reader(sum.step, sum->output()).value_or(-1), "copy");
  if (!cast || !is_same_whole(cast->input(0), sum->output()) || !is_whole(cast->output())) return {};
  return cast->output().dtype() == DType::f32 && cast->output().device() == sum->device() ? cast : Link();
}

void take_side_sum(Rewriter& rewriter, Formulas& formulas, int step, const Candidate& candidate) {
  const Call& call = candidate.host.call;
  const Tensor& summed = call.input(candidate.offer->side_sum->input);
  for (const int reader : rewriter.readers(rewriter.last_writer(step, summed), summed)) {
    const Link sum = link_at(rewriter, reader, "sum");
    if (!sum || !shares_storage(sum->input(0), summed)) continue;
    if (!is_side_sum(sum, summed, candidate.offer->side_sum->kept_dim)) continue;
    const Link cast = widening_of(rewriter, sum);
    const Tensor& result = cast ? cast->output() : sum->output();
    if (uses_storage(call, result) || uses_storage(call, sum->output())) continue;
    Candidate summing = candidate;
    CallAccess::outputs(summing.host.call).push_back(result);
    summing.host.savings = {1, static_cast<double>(summed.nbytes())};
    const std::vector<int> steps{step, reader, cast ? cast.step : reader};
    if (try_to_host(rewriter, formulas, steps, std::move(summing), empty_epilogue(call.output()), true)) return;
  }
}

/// If the two are far apart, the tensors of the one that moves would hold their memory for much longer.
bool take_reader(Rewriter& rewriter, Formulas& formulas, int step, Candidate candidate, int reader) {
  const Tensor output = candidate.host.call.output();
  if (reader - step > far_apart && output.nbytes() >= much_memory) return false;
  FormulaList reading = formulas.at(rewriter, reader);
  if (reading.size() != 1 || reading.front().device != output.device()) return false;
  std::optional<Formula> formula = as_epilogue(std::move(reading.front()), candidate.host);
  if (!formula) return false;
  const bool is_needed = rewriter.only_reader(step, output) != reader;
  candidate.host.savings.launches += 1;
  candidate.host.savings.bytes += static_cast<double>(output.nbytes()) * (is_needed ? 1 : 2);
  return try_to_host(rewriter, formulas, {step, reader}, std::move(candidate), std::move(*formula), is_needed);
}

LoadWork work_of(const Formula& load) {
  LoadWork work{0, !load.stores.empty()};
  for (const Formula::Node& node : load.nodes) {
    const bool is_costly = node.is_costly || node.kind == Formula::Node::Kind::dropout;
    if (node.kind != Formula::Node::Kind::load) work.operations += is_costly ? 4 : 1;
  }
  return work;
}

}  // namespace

std::optional<Candidate> candidate_at(const Rewriter& rewriter, Formulas& formulas, int step) {
  const Call* const call = rewriter.call(step);
  if (call == nullptr) return {};
  if (const Fusion* const fusion = fusion_of(*call)) {
    if (fusion->host == nullptr || fusion->host->plan.held_tiles > 0) return {};
    return Candidate{epilogue_host_of(fusion->host->call), *fusion->host};
  }
  const EpilogueHost* const offer = epilogue_host_of(*call);
  if (offer == nullptr || call->output().numel() == 0 || !covers_storage(call->output())) return {};
  const auto is_overwritten = [&](const Tensor& input) {
    return input.defined() && shares_storage(input, call->output());
  };
  if (std::ranges::any_of(call->inputs(), is_overwritten) || !formulas.is_available(*call)) return {};
  Candidate candidate{offer, {*call, {}}};
  CallAccess::scratch(candidate.host.call) = Tensor();
  return candidate;
}

Tensor take_moments(Rewriter& rewriter, Formulas& formulas, int reader, const Tensor& images) {
  const int step = rewriter.last_writer(reader, images);
  std::optional<Candidate> candidate = step >= 0 ? candidate_at(rewriter, formulas, step) : std::nullopt;
  if (!candidate || !candidate->offer->takes_moments || candidate->host.savings.launches > 0) return {};
  if (!is_same_view(candidate->host.call.output(), images)) return {};
  Host& host = candidate->host;
  CallAccess::outputs(host.call).emplace_back();  // a plan sees only that it is asked for
  host.savings = {1, static_cast<double>(images.nbytes())};
  std::optional<EpiloguePlan> plan = candidate->offer->plan(host.call, host.savings);
  if (!plan) return {};
  host.plan = std::move(*plan);
  Formula formula = empty_epilogue(images);
  formula.stores.push_back({formula.nodes[0].array, 0});
  Tensor moments;
  const bool is_replaced = rewriter.replace({step}, [&] {
    CallAccess::outputs(host.call).back() = moments = empty({2, images.size(1)}, {DType::f32, images.device()});
    formulas.call({std::move(formula)}, std::make_shared<Host>(std::move(host)));
  });
  return is_replaced ? moments : Tensor();
}

void take_side_sums(Rewriter& rewriter, Formulas& formulas) {
  for (int step = 0; step < rewriter.size(); ++step) {
    const std::optional<Candidate> candidate = candidate_at(rewriter, formulas, step);
    if (candidate && candidate->offer->side_sum && candidate->host.savings.launches == 0)
      take_side_sum(rewriter, formulas, step, *candidate);
  }
}

// From the last call back, so that a formula which reads several outputs goes to the last and holds up no other.
void take_epilogues(Rewriter& rewriter, Formulas& formulas) {
  for (int step = rewriter.size() - 1; step >= 0; --step) {
    const std::optional<Candidate> candidate = candidate_at(rewriter, formulas, step);
    if (!candidate) continue;
    const Tensor& output = candidate->host.call.output();
    const auto is_taken = [&](int reader) { return take_reader(rewriter, formulas, step, *candidate, reader); };
    if (std::ranges::none_of(rewriter.readers(step, output), is_taken) && candidate->host.savings.launches == 0)
      try_to_host(rewriter, formulas, {step}, *candidate, empty_epilogue(output), true);
  }
}

// It follows `take_epilogues`, since an epilogue computes each value only once.
void take_loads(Rewriter& rewriter, Formulas& formulas) {
  for (int step = 0; step < rewriter.size(); ++step) {
    const Fusion* const fusion = rewriter.call(step) != nullptr ? fusion_of(*rewriter.call(step)) : nullptr;
    if (fusion == nullptr || fusion->host == nullptr || !fusion->host->plan.takes_load) continue;
    Host host = *fusion->host;
    const Tensor input = host.call.input(0);
    const int maker = rewriter.last_writer(step, input);
    FormulaList making = formulas.at(rewriter, maker);
    std::optional<Formula> load = making.size() == 1 ? as_load(std::move(making.front()), *fusion) : std::nullopt;
    if (!load) continue;
    host.loaded_node = load->stores.back().node;
    if (rewriter.only_reader(maker, input) == step) load->stores.pop_back();
    if (!host.plan.takes_load(work_of(*load))) continue;
    rewriter.replace({maker, step}, [&] {
      formulas.call({fusion->formulas.front(), std::move(*load)}, std::make_shared<Host>(std::move(host)));
    });
  }
}

}  // namespace kiln::detail
