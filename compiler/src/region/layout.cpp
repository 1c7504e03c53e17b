#include "layout.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "kiln/kernel/layout.h"

namespace kiln::detail {
namespace {

using StepKind = Region::Step::Kind;

/// Rows are an odd multiple of 16 bytes apart, so that any eight of them lie in different banks.
ChipLayout::Buffer padded_buffer(int rows, int columns, DType dtype) {
  const int bytes = static_cast<int>(size_of(dtype));
  const auto padded = [&](int count) { return count <= 8 && bytes >= 4 ? 8 : ceil_div(count, 16) * 16; };
  return {-1, padded(rows), padded(columns), (padded(columns) * bytes / 16 | 1) * 16 / bytes};
}

int bytes_of(const ChipLayout::Buffer& buffer, DType dtype) {
  return ceil_div(buffer.rows * buffer.pitch * static_cast<int>(size_of(dtype)), 16) * 16;
}

/// The fewest fragments for a warp, and then the fewest to read.
ChipLayout::Rectangles share_out(const Region::Total& total, int warps) {
  ChipLayout::Rectangles best;
  const auto cost = [](const auto& cut) { return std::pair(cut.strips * cut.packs, cut.strips + (cut.packs + 1) / 2); };
  for (int down = 1; down <= std::min(warps, ceil_div(total.lines, 16)); ++down) {
    const int packs = ceil_div(ceil_div(total.width, 8), warps / down);
    const ChipLayout::Rectangles cut{down, ceil_div(total.width, 8 * packs), ceil_div(total.lines, 16 * down), packs};
    if (down == 1 || cost(cut) < cost(best)) best = cut;
  }
  return best;
}

bool needs_buffer(const Region& region, const ChipLayout& layout, size_t i, size_t operand) {
  const Region::Step& step = region.steps[i];
  return step.kind == StepKind::outer ||
         (step.kind == StepKind::product && operand == 0 && !layout.steps[i].is_from_registers) ||
         (step.kind == StepKind::rearrange && region.operand(step, operand).width > 1);
}

/// A buffer, and the phases in which it is in use.
struct Tenancy {
  ChipLayout::Buffer* buffer = nullptr;
  int bytes = 0, first = 0, last = 0;
};

/// Gives each the lowest place that is free throughout, and returns the end of them all.
int find_places(const std::vector<Tenancy>& tenancies, int start) {
  std::map<int, const Tenancy*> present;  // by offset
  int end = start;
  for (const Tenancy& tenancy : tenancies) {
    std::erase_if(present, [&](const auto& entry) { return entry.second->last < tenancy.first; });
    int offset = start;
    for (const auto& [taken, other] : present) {
      if (taken - offset >= tenancy.bytes) break;
      offset = taken + other->bytes;
    }
    present[tenancy.buffer->offset = offset] = &tenancy;
    end = std::max(end, offset + tenancy.bytes);
  }
  return end;
}

/// Decides which loads come early and which values are read again, and so counts the registers.
void plan_registers(ChipLayout& layout, const Region& region, const std::vector<int>& phase,
                    const std::vector<int>& last_phase) {
  constexpr int for_addresses_and_fragments = 40, for_early_loads = 48;
  const auto registers_of = [&](int width, bool has_rows, DType dtype) {
    const int elements = (has_rows ? 2 * layout.shape.strips : 1) * (width == 1 ? 1 : 2 * layout.packs(width));
    return ceil_div(elements * static_cast<int>(std::max<size_t>(size_of(dtype), 2)), 4);
  };
  const size_t count = region.steps.size();
  std::vector<int> change(count + 1), held_until(count), read_in = phase, first_use(region.totals.size(), -1);
  const auto hold = [&](size_t from, size_t to, int registers) {
    change[from] += registers;
    change[to] -= registers;
  };
  int early = 0;
  for (int i = 0; i < static_cast<int>(count); ++i) {
    const Region::Step& step = region.steps[i];
    const int own = registers_of(step.width, step.has_rows, step.node.dtype);
    held_until[i] = i;
    // In a loop, what is the same for all rows waits in the L1 cache.
    const bool may_be_early = step.kind == StepKind::load && (step.has_rows || !layout.loops);
    early += may_be_early ? own : 0;
    if (may_be_early && early <= for_early_loads) {
      layout.steps[i].is_early = true;
      hold(0, i, own);
    }
    if (step.kind <= StepKind::product) hold(i, i + 1, registers_of(step.width, step.has_rows, DType::f32));
    if (step.kind == StepKind::total || step.kind == StepKind::outer) {
      const ChipLayout::Rectangles& cut = layout.totals[step.index];
      const int sums =
          step.kind == StepKind::outer ? 4 * cut.strips * cut.packs : registers_of(step.width, false, step.node.dtype);
      int& since = first_use[step.index];
      const bool is_stored_soon = step.kind == StepKind::outer && !layout.loops;
      if (is_stored_soon) hold(since < 0 ? i : since, i + 1, sums);
      if (!is_stored_soon && since < 0) hold(layout.loops ? 0 : i, count, sums);
      since = i + 1;
    }
    for (size_t k = 0; k < step.node.operands.size(); ++k) {
      const int value = step.node.operands[k];
      if (value < 0 || needs_buffer(region, layout, i, k) || layout.steps[i].is_copied_out) continue;
      const Region::Step& made = region.steps[value];
      if (made.has_rows && phase[i] <= last_phase[value] && phase[i] >= read_in[value] + 2) {
        layout.steps[i].rereads.push_back(value);
        std::tie(read_in[value], held_until[value]) = std::pair(phase[i], i);
      }
      hold(std::exchange(held_until[value], i), i, registers_of(made.width, made.has_rows, made.node.dtype));
    }
  }
  std::partial_sum(change.begin(), change.end(), change.begin());
  layout.registers = std::ranges::max(change) + for_addresses_and_fragments;
}

}  // namespace

ChipLayout::ChipLayout(const Region& region, const BlockShape& block, bool has_several_tiles)
    : shape(block), loops(has_several_tiles), steps(region.steps.size()) {
  for (const Region::Weight& weight : region.weights) {
    weights.push_back(padded_buffer(weight.rows, weight.columns, weight.dtype));
    weights.back().offset = std::exchange(shared_bytes, shared_bytes + bytes_of(weights.back(), weight.dtype));
  }
  for (const Region::Total& total : region.totals) totals.push_back(share_out(total, shape.warps()));
  for (size_t i = 0; i < steps.size(); ++i) {
    const Region::Step& step = region.steps[i];
    steps[i].is_from_registers = step.kind == StepKind::product && size_of(region.operand(step, 0).node.dtype) == 2 &&
                                 (shape.warps_across == 1 || region.operand(step, 0).width <= 8);
    for (size_t k = 0; k < step.node.operands.size(); ++k) {
      if (!needs_buffer(region, *this, i, k)) continue;
      const Region::Step& made = region.operand(step, k);
      steps[step.node.operands[k]].buffer = padded_buffer(shape.rows(), made.width, made.node.dtype);
    }
  }

  std::vector<int> phase(steps.size()), last_phase(steps.size(), -1);
  for (size_t i = 0; i < steps.size(); ++i) {
    const Region::Step& step = region.steps[i];
    steps[i].is_copied_out = step.kind == StepKind::store && steps[step.node.operands[0]].buffer &&
                             step.access.is_plain(step.width) && region.operand(step, 0).width == step.width;
    const auto is_read_there = [&](size_t k) { return steps[i].is_copied_out || needs_buffer(region, *this, i, k); };
    for (size_t k = 0; k < step.node.operands.size(); ++k)
      steps[i].follows_barrier |= is_read_there(k) && phase[step.node.operands[k]] == phases - 1;
    if (step.kind == StepKind::product && phases == 1 && !loops) steps[i].follows_barrier = true;  // for its weight
    if (step.kind == StepKind::reduce && step.span > 8 && shape.warps_across > 1)
      steps[i].exchange = {-1, shape.rows(), shape.warps_across, shape.warps_across | 1};
    phases += steps[i].follows_barrier || steps[i].exchange ? 1 : 0;
    phase[i] = phases - 1;
    for (size_t k = 0; k < step.node.operands.size(); ++k) {
      if (is_read_there(k)) last_phase[step.node.operands[k]] = phase[i];
    }
  }

  std::vector<Tenancy> tenancies;
  for (size_t i = 0; i < steps.size(); ++i) {
    const Formula::Node& node = region.steps[i].node;
    Step& step = steps[i];
    if (step.exchange)
      tenancies.push_back({&step.exchange, bytes_of(step.exchange, node.compute), phase[i] - 1, phase[i]});
    if (step.buffer) tenancies.push_back({&step.buffer, bytes_of(step.buffer, node.dtype), phase[i], last_phase[i]});
  }
  shares.resize(region.totals.size());
  for (size_t i = 0; i < shares.size(); ++i) {
    const Region::Total& total = region.totals[i];
    if (total.is_outer) continue;
    shares[i] = {-1, shape.warps_down, total.width, total.width};
    tenancies.push_back({&shares[i], bytes_of(shares[i], total.reduction.compute), phases - 1, phases});
  }
  shared_bytes = find_places(tenancies, shared_bytes);
  for (size_t i = 0; i < steps.size(); ++i) phase[i] -= steps[i].exchange ? 1 : 0;  // when its operand is read
  plan_registers(*this, region, phase, last_phase);
}

int ChipLayout::packs(int columns) const {
  return columns <= 8 ? 1 : ceil_div(ceil_div(columns, 16) * 2, shape.warps_across);
}

}  // namespace kiln::detail
