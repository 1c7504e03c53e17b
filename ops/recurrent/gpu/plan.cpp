// Chooses how the GPU's kernels share out their work, and writes their source.
#include "recurrent/gpu/plan.h"

#include <algorithm>

#include "kiln/detail/functor_source.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"

namespace kiln::recurrent {
namespace {

constexpr int most_multiplying_warps = 8;  // more would leave a thread fewer than 255 registers

int pieces_of(int64_t count, int64_t size) { return static_cast<int>(ceil_div(count, size)); }

bool may_use_matrix_units(const Problem& problem, const Card& card, bool allows_tf32) {
  return card.has_matrix_units && (size_of(problem.dtype) == 2 || (problem.dtype == DType::f32 && allows_tf32));
}

/// What is free to choose. The rest of a plan follows from it.
struct Choice {
  bool uses_matrix_units, has_cell_warps;
  int most_blocks, rows, most_splits;
};

class Arrangement : public Plan {
 public:
  Arrangement(const Problem& problem, const Choice& choice) : Plan{}, problem_(problem) {
    uses_matrix_units = choice.uses_matrix_units;
    rows = choice.rows;
    units = 8 * pieces_of(problem.hidden, 8 * choice.most_blocks);  // so that they fill messages of 16 bytes
    blocks = pieces_of(problem.hidden, units);
    const int64_t own = problem.gates * units, all = blocks * units;
    const int all_tiles = pieces_of(problem.is_grad ? all : own, 16);
    const int all_chunks = pieces_of((problem.is_grad ? own : all) * operand_bytes(), 16 * sum_bytes());
    chunks = pieces_of(all_chunks, choice.most_splits);
    splits = pieces_of(all_chunks, chunks);
    tiles = pieces_of(all_tiles, most_multiplying_warps / choice.most_splits);
    groups = pieces_of(all_tiles, tiles);
    first_cell_thread = choice.has_cell_warps ? 32 * groups * splits : 0;
    threads = std::max(32 * groups * splits, first_cell_thread + 32 * std::min(8, pieces_of(rows * units, 32)));

    // The weights get the registers that the addresses, the sums and the cells leave.
    const int registers = std::min(255, 512 / pieces_of(threads, 128) / 8 * 8), words = sum_bytes() / 4;
    const int sums = tiles * (uses_matrix_units ? 4 * pieces_of(rows, 8) : 2 * rows);
    const int spare = registers - 48 - (sums + cells() * (problem.is_grad ? 24 : 14)) * words;
    held_chunks = std::min(chunks, spare / (8 * tiles * words));

    // As `Shared` in product.cuh.
    const int stored = std::max(4, 8 * tiles * (chunks - held_chunks) * 32 * groups * splits);
    const int64_t vector = (16 * splits * chunks) | 16, part = (problem.is_grad ? units : own) + 4;
    const int buffers = blocks > 1 ? 2 : 1;
    shared_bytes =
        (stored + buffers * rows * (vector + parts() * part)) * sum_bytes() + rows * units * operand_bytes() + 16;
  }

  /// Whether the card can run it. If so, it gets its estimates, whose figures are fitted to times on an H100.
  bool estimate_for(const Card& card) {
    if (card.clusters[blocks] == 0 || held_chunks < 1 || shared_bytes > card.shared_bytes) return false;
    if (cells() > 4) return false;  // slower than a second wave of clusters
    const int waves = pieces_of(problem_.batch, rows * card.clusters[blocks]);
    const bool has_cell_warps = first_cell_thread > 0;
    // Those warps hide the time of the gradient's slopes, which pays only while latency is the limit.
    if (has_cell_warps && (!problem_.is_grad || waves > 1)) return false;

    const int warps = groups * splits, turns = pieces_of(warps, 4);  // a multiprocessor runs four warps at a time
    const double product = uses_matrix_units ? (23 * chunks + (2 * chunks + 8.5) * tiles * turns) * pieces_of(rows, 8)
                                             : 2.2 * sum_bytes() * tiles * chunks * rows * turns;
    const double stored = 2.3 * warps * tiles * (chunks - held_chunks);
    const double slopes = has_cell_warps ? 0 : 80, adding = 0.07 * splits * rows * problem_.gates * units;
    const double in_cells = 40 + 230 * cells() + (problem_.is_grad ? slopes : adding);
    const double stores = rows * units * blocks * (problem_.is_grad ? splits / 2.0 : operand_bytes() / 16.0);
    const double message = blocks == 1 ? 0 : 82 + 0.34 * stores + (blocks > 8 ? 25 * rows : 0);
    const double loading = 1000 + 0.025 * problem_.gates * units * problem_.hidden * size_of(problem_.dtype);
    start_time = 3000 + waves * loading;
    step_time = waves * (product + stored + in_cells + message);
    return true;
  }

 private:
  int sum_bytes() const { return size_of(compute_dtype(problem_.dtype)); }
  int operand_bytes() const { return uses_matrix_units ? static_cast<int>(size_of(problem_.dtype)) : sum_bytes(); }
  int cells() const { return pieces_of(rows * units, threads - first_cell_thread); }  // of a thread
  int parts() const { return problem_.is_grad ? blocks * splits : splits; }

  Problem problem_;
};

}  // namespace

std::optional<Plan> best_plan(const Problem& problem, const Card& card, bool allows_tf32) {
  constexpr int64_t most_hidden = 4096, most_rows = 1 << 26;  // so that sizes and blocks can be counted in an int
  constexpr int64_t usual_steps = 64;
  if (problem.hidden > most_hidden || problem.batch > most_rows) return {};
  std::optional<Plan> best;
  const auto consider = [&](const Choice& choice) {
    Arrangement plan(problem, choice);
    if (plan.estimate_for(card) && (!best || plan.time_of(usual_steps) < best->time_of(usual_steps))) best = plan;
  };
  for (int blocks = 1; blocks <= most_cluster_blocks; blocks *= 2) {
    for (const int rows : {1, 2, 4, 8, 16, 24, 32, 64}) {
      for (int splits = 1; splits <= most_multiplying_warps; splits *= 2) {
        for (const bool has_cell_warps : {false, true}) {
          consider({false, has_cell_warps, blocks, rows, splits});
          if (may_use_matrix_units(problem, card, allows_tf32)) consider({true, has_cell_warps, blocks, rows, splits});
        }
      }
    }
  }
  return best;
}

// A step there is a few launches, traffic for each cell, and two products at the library's rate, on all
// multiprocessors.
double time_in_other_ops(const Problem& problem, const Card& card, bool allows_tf32) {
  const auto bytes = static_cast<double>(size_of(problem.dtype));
  const double operations_rate = (may_use_matrix_units(problem, card, allows_tf32) ? 4500 : 900) / bytes;
  const double of_cell = 1.5 * bytes + 4.0 * problem.gates * problem.hidden / operations_rate;
  return problem.steps * (7000 + of_cell * problem.batch * problem.hidden / card.clusters[1]);
}

detail::rtc::Source source_of(const Problem& problem, const Plan& plan) {
  using detail::concat;
  const auto constant = [](const char* name, int64_t value) {
    return concat("  static constexpr int ", name, " = ", value, ";\n");
  };
  const std::string text = concat(
      "#include \"recurrent/gpu/steps.cuh\"\nusing namespace kiln::recurrent;\nstruct Sizes {\n  using T = ",
      detail::type_in_source(problem.dtype), ";\n  using S = ", detail::type_in_source(problem.state_dtype), ";\n",
      constant("is_grad", problem.is_grad), constant("gates", problem.gates), constant("hidden", problem.hidden),
      constant("is_weight_aligned", problem.is_weight_aligned), constant("uses_matrix_units", plan.uses_matrix_units),
      constant("threads", plan.threads), constant("first_cell_thread", plan.first_cell_thread),
      constant("blocks", plan.blocks), constant("rows", plan.rows), constant("units", plan.units),
      constant("groups", plan.groups), constant("splits", plan.splits), constant("tiles", plan.tiles),
      constant("chunks", plan.chunks), constant("held_chunks", plan.held_chunks),
      "};\nstatic_assert(sizeof(Shared<Sizes>) <= ", plan.shared_bytes, ");\nextern \"C\" __global__ void ",
      plan.blocks > 1 ? concat("__cluster_dims__(", plan.blocks, ", 1, 1) ") : "",
      "__launch_bounds__(Sizes::threads, 1)\nrecurrent_steps(const Arguments<Sizes::T, Sizes::S> a) { ",
      problem.is_grad ? "walk_back" : "walk", "<Sizes>(a); }\n");
  return {.text = text, .headers = detail::device_headers()};
}

}  // namespace kiln::recurrent
