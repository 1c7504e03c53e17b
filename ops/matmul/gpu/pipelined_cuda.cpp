// The host's side of pipelined_product.cuh: its tiles, when it runs, and its launch.
#include <algorithm>

#include "kiln/detail/functor_source.h"
#include "kiln/detail/gpu.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"
#include "matmul/gpu/pipelined.h"

namespace kiln::detail::product {
namespace {

// `own_time` and `library_time` are in microseconds. Their constants were fitted to an H100, on some 70 products of
// transformers and perceptrons, so that the lower estimate names the faster kernel. Rates are for each multiprocessor.

double memory_bytes(const Gemm& g) { return 2 * static_cast<double>((g.m + g.n) * g.k + g.m * g.n); }

/// A step waits for the matrix units or for the L2 cache. A row of a box that straddles two cache lines costs more.
double own_time(const Gemm& g, const Sharing& sharing, double bytes, double multiprocessors) {
  constexpr double launch = 1.3, second_launch = 1.1, step_latency = 0.035, round_latency = 0.05;
  constexpr double step_rate = 47.8e3, round_rate = 15.5e3, last_round_rate = 23.2e3, part_rate = 3.4e3;  // elements
  constexpr double cache_rate = 100e3, memory_rate = 26.4e3;                                              // bytes
  const Pipeline& block = sharing.block;
  const double area = block.rows() * block.columns, splits = static_cast<double>(sharing.split.count);
  const double straddling = g.b.leading % Pipeline::depth == 0 ? 1 : block.b_along_lines && !block.is_split ? 2 : 1.2;
  const double loaded =
      (block.rows() + block.columns * straddling) * 128 * splits * static_cast<double>(sharing.blocks);
  const double step = std::max(area / step_rate, loaded / multiprocessors / cache_rate) + step_latency;
  const double round = static_cast<double>(sharing.steps()) * step + area / round_rate;
  const double adding = second_launch + splits * static_cast<double>(g.m * g.n) / multiprocessors / part_rate;
  const auto rounds = static_cast<double>(sharing.rounds());
  return launch + rounds * round_latency + area / last_round_rate + (block.is_split ? adding : 0) +
         std::max(rounds * round, bytes / multiprocessors / memory_rate);
}

/// With a whole number of blocks for each column of tiles, and tiles counted along rows, a block keeps to its columns.
Sharing keeping_columns(Sharing sharing, int64_t across) {
  sharing.blocks = sharing.blocks / across * across;
  sharing.band = 1;
  return sharing;
}

/// Every tile, with its terms whole, or split so that the blocks fill the GPU or half of it. The largest tiles leave
/// registers for too few writers to keep up with an epilogue.
std::vector<Sharing> sharings_of(const Gemm& gemm, const Demands& demands, int64_t multiprocessors) {
  std::vector<Sharing> all;
  for (const int groups : {1, 2}) {
    for (const int columns : {32, 64, 96, 128, 160, 192, 256}) {
      if (columns == 256 && (groups == 1 || gemm.k < 1024)) continue;      // its three writers need a long product
      if (!gemm.b.transposed && columns % Pipeline::depth != 0) continue;  // its boxes are 64 columns wide
      const int64_t across = ceil_div(gemm.n, int64_t{columns});
      const int64_t tiles = ceil_div(gemm.m, int64_t{groups} * Pipeline::group_rows) * across;
      for (const int64_t blocks : {tiles, multiprocessors / 2, multiprocessors}) {
        const int64_t wanted = std::max<int64_t>(std::min(blocks / tiles, gemm.k / (2 * Pipeline::depth)), 1);
        const int64_t terms = ceil_div(gemm.k, wanted * Pipeline::depth) * Pipeline::depth;
        const Split split{ceil_div(gemm.k, terms), terms};
        const Pipeline block{groups,          columns,       gemm.a.transposed,    !gemm.b.transposed,
                             split.count > 1, demands.gates, demands.takes_moments};
        const Sharing sharing{block, split, tiles, std::min(tiles, multiprocessors)};
        const bool has_few_writers = demands.has_epilogue && groups == 2 && columns > 128;
        if (demands.takes_moments) {  // a block keeps to its columns, and so must each of its writers
          if (!block.is_split && 256 % columns == 0 && across <= multiprocessors)
            all.push_back(keeping_columns(sharing, across));
        } else if (block.is_split ? demands.gates == 1 : !has_few_writers) {
          all.push_back(sharing);
        }
      }
    }
  }
  return all;
}

/// A block that can hold all its terms of b keeps them from tile to tile, which halves what it reads from the L2 cache,
/// unless that leaves more rounds.
Sharing with_stages(Sharing sharing, const Gemm& gemm, const gpu::Properties& device) {
  const int64_t room = static_cast<int64_t>(device.max_shared_bytes) - sharing.block.front_bytes();
  const int64_t steps = sharing.steps(), across = ceil_div(gemm.n, int64_t{sharing.block.columns});
  sharing.stages =
      std::min({room / sharing.block.stage_bytes(), sharing.rounds() * steps, int64_t{Pipeline::most_stages}});
  if (sharing.rounds() < 3 || steps > sharing.stages || across > sharing.blocks) return sharing;
  Sharing keeping = keeping_columns(sharing, across);
  keeping.stages = sharing.stages / steps * steps;
  keeping.keeps_b = true;
  return keeping.rounds() == sharing.rounds() ? keeping : sharing;
}

TensorMap map_of(const Lines& lines, int terms, bool is_along_lines, int box_lines) {
  return is_along_lines ? tensor_map(lines.first, terms, lines.count, lines.term_stride, Pipeline::depth)
                        : tensor_map(lines.first, lines.count, terms, lines.line_stride, box_lines);
}

}  // namespace

// The copy engine needs rows that start at multiples of 16 bytes, and the kernel takes columns and biases in pairs.
bool can_pipeline(const Call& call, const Gemm& gemm, int gates) {
  const auto has_aligned_rows = [](const MatrixLayout& matrix) {
    return matrix.alignment == 16 && matrix.leading % 8 == 0;
  };
  if (gpu::properties(call.device()).compute_capability != 90 || size_of(gemm.dtype) != 2) return false;
  if (gemm.m * gemm.n * gemm.k == 0 || !fits_arguments(gemm) || gemm.n % (2 * gates) != 0) return false;
  return has_aligned_rows(gemm.a) && has_aligned_rows(gemm.b) && (!call.has_input(2) || gemm.bias_alignment >= 4) &&
         (gates == 1 || (gates == 2 && gemm.b.transposed));
}

double library_time(const Gemm& g, const Savings& savings, double multiprocessors) {
  constexpr double launch = 2.55, splitting = 4.55, saved_launch = 1;
  constexpr double term_rate = 3.13e6, result_rate = 11.3e3, memory_rate = 19.8e3, saved_rate = 26.4e3;
  const auto results = static_cast<double>(g.m * g.n);
  const double working = results * static_cast<double>(g.k) / term_rate + results / result_rate;
  return launch + (g.k >= 4096 && results < 1 << 20 ? splitting : 0) + savings.launches * saved_launch +
         (std::max(working, memory_bytes(g) / memory_rate) + savings.bytes / saved_rate) / multiprocessors;
}

std::optional<Sharing> best_sharing(const Gemm& gemm, const Demands& demands, Device device) {
  const gpu::Properties& gpu = gpu::properties(device);
  std::vector<Sharing> all = sharings_of(gemm, demands, gpu.multiprocessors);
  for (Sharing& sharing : all) sharing.time = own_time(gemm, sharing, demands.bytes, gpu.multiprocessors);
  if (all.empty()) return {};
  return with_stages(std::ranges::min(all, {}, &Sharing::time), gemm, gpu);
}

EpiloguePlan Sharing::plan(const Call& call, const Gemm& gemm, const PipelinedBody& body) const {
  const auto run = [own = *this, gemm, launch = body.launch](const Call& launched, const Epilogue& epilogue) {
    const BlockGrid grid{static_cast<unsigned>(own.blocks), static_cast<unsigned>(own.split.count),
                         static_cast<size_t>(own.block.front_bytes() + own.stages * own.block.stage_bytes())};
    Arguments p = own.split.arguments(launched, gemm);
    launch(launched, {{}, {}, p, static_cast<int>(own.stages), own.band, own.keeps_b}, grid, epilogue);
    own.split.add_parts(p, epilogue);
    if (!own.block.takes_moments) return;
    p.splits = static_cast<int>(own.parts_of_moments(gemm));
    epilogue.launch(1, {static_cast<unsigned>(gemm.n / 2)}, &p);
  };
  const std::string function =
      concat(body.function, '<', type_in_source(gemm.dtype), ", ", block.takes_moments ? "void" : row_sum_type(call),
             ", product::Pipeline{", block.groups, ", ", block.columns, ", ", block.a_along_lines, ", ",
             block.b_along_lines, ", ", block.is_split, ", ", block.gates, ", ", block.takes_moments, "}>");
  EpiloguePlan plan{.name = "pipelined",
                    .run = run,
                    .header = body.header,
                    .bodies = {{function, body.arguments, static_cast<unsigned>(block.threads())}},
                    .width = width_dividing(gemm.n, 8 * block.gates)};
  split.add_to(plan, call, gemm);
  if (block.takes_moments) {
    plan.bodies.push_back({"product::merge_moments", "product::Arguments", adding_threads});
    plan.scratch = parts_of_moments(gemm) * gemm.n * 4 * sizeof(float);
  }
  return plan;
}

std::optional<EpiloguePlan> plan_pipelined(const Call& call, const Savings& savings, int gates) {
  const Gemm gemm = gemm_of(call).value();
  if (!can_pipeline(call, gemm, gates)) return {};
  const int multiprocessors = gpu::properties(call.device()).multiprocessors;
  const Demands demands{gates, savings.launches > 0, false, memory_bytes(gemm)};
  const Sharing best = best_sharing(gemm, demands, call.device()).value();
  // The usual epilogue of a weight's gradient is the cast to f32, which the library does too.
  Savings saved = savings;
  if (gemm.a.transposed && savings.launches > 0 && call.outputs().size() == 1)
    saved = {savings.launches - 1, std::max(0.0, savings.bytes - 2 * static_cast<double>(call.output().nbytes()))};
  if (best.time >= library_time(gemm, saved, multiprocessors)) return {};
  constexpr double short_time = 10;  // a longer product that saves nothing is at best level with the library's
  if (savings.launches == 0 && best.time > short_time) return {};
  const auto launch = [block = best.block](const Call&, PipelinedArguments given, const BlockGrid& grid,
                                           const Epilogue& epilogue) {
    const Arguments& p = given.product;
    given.a = map_of(p.a, p.terms, block.a_along_lines, block.rows());
    given.b = map_of(p.b, p.terms, block.b_along_lines, block.columns / block.gates);
    epilogue.launch(0, grid, &given);
  };
  return best.plan(
      call, gemm,
      {"matmul/gpu/pipelined_product.cuh", "product::pipelined::multiply", "product::PipelinedArguments", launch});
}

}  // namespace kiln::detail::product
