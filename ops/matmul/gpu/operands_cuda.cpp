#include "matmul/gpu/operands.h"

#include <algorithm>
#include <bit>

#include "kiln/detail/functor_source.h"
#include "kiln/kernel/layout.h"
#include "kiln/kernel/require.h"

namespace kiln::detail::product {
namespace {

Loads loads_of(const Gemm& gemm, const MatrixLayout& layout, bool lies_along_terms, int64_t lines) {
  const auto pack = static_cast<int64_t>(16 / size_of(gemm.dtype));
  if (layout.alignment < 16 || layout.leading % pack != 0 || (lies_along_terms ? gemm.k : lines) % pack != 0)
    return Loads::single;
  return lies_along_terms ? Loads::along_terms : Loads::along_lines;
}

Lines lines_of(const Tensor& operand, const MatrixLayout& layout, bool lies_along_terms, int64_t count) {
  const int leading = static_cast<int>(layout.leading);
  return {operand.raw_data(), static_cast<int>(count), lies_along_terms ? leading : 1, lies_along_terms ? 1 : leading};
}

int64_t part_size(const Call& call, const Gemm& gemm) {
  return 4 * (ceil_div(gemm.m * gemm.n, int64_t{4}) + (call.outputs().size() > 1 ? ceil_div(gemm.m, int64_t{4}) : 0));
}

}  // namespace

bool fits_arguments(const Gemm& gemm) {
  const auto fits_int = [](const MatrixLayout& layout, int64_t rows, int64_t columns) {
    return (layout.transposed ? columns : rows) * layout.leading < int64_t{1} << 30;
  };
  return gemm.batch == 1 && (gemm.c.leading == gemm.n || gemm.m == 0 || gemm.n == 0) &&
         fits_int(gemm.a, gemm.m, gemm.k) && fits_int(gemm.b, gemm.k, gemm.n) && fits_int(gemm.c, gemm.m, gemm.n);
}

// Each tile reads its own rows of a and columns of b, 256 bytes a term. Past a quarter of a megabyte for one tile, or
// 16 for all, that takes longer than a library's larger tiles do. So do more tiles than run at once.
bool is_small(const Gemm& gemm) {
  const int64_t tiles = ceil_div(gemm.m, int64_t{small_tile}) * ceil_div(gemm.n, int64_t{small_tile});
  return gemm.dtype == DType::f32 && gemm.batch == 1 && gemm.k <= 1024 && tiles <= 256 && tiles * gemm.k <= 1 << 16;
}

Loads loads_of_a(const Gemm& gemm) { return loads_of(gemm, gemm.a, !gemm.a.transposed, gemm.m); }
Loads loads_of_b(const Gemm& gemm) { return loads_of(gemm, gemm.b, gemm.b.transposed, gemm.n); }

Arguments arguments_of(const Call& call, const Gemm& gemm) {
  Arguments arguments{};
  arguments.a = lines_of(call.input(0), gemm.a, !gemm.a.transposed, gemm.m);
  arguments.b = lines_of(call.input(1), gemm.b, gemm.b.transposed, gemm.n);
  arguments.terms = static_cast<int>(gemm.k);
  if (call.has_input(2)) arguments.bias = call.input(2).raw_data();
  if (call.outputs().size() > 1) arguments.row_sums = call.output(1).raw_data();
  return arguments;
}

const char* row_sum_type(const Call& call) {
  return call.outputs().size() > 1 ? type_in_source(call.output(1).dtype()) : "void";
}

int Split::lanes() const {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(ceil_div(count, int64_t{loads_per_lane}), 16)));
}

void Split::add_to(EpiloguePlan& plan, const Call& call, const Gemm& gemm) const {
  if (count == 1) return;
  const std::string function = concat("product::add_parts<", type_in_source(call.output().dtype()), ", ",
                                      row_sum_type(call), ", ", lanes(), '>');
  plan.bodies.push_back({function, "product::Arguments", adding_threads});
  plan.scratch = count * part_size(call, gemm) * sizeof(float);
  plan.width = width_dividing(gemm.m * gemm.n, 4);
}

Arguments Split::arguments(const Call& call, const Gemm& gemm) const {
  Arguments given = arguments_of(call, gemm);
  given.splits = static_cast<int>(count);
  given.split_terms = static_cast<int>(terms);
  given.parts = call.scratch<float>();
  given.part_size = static_cast<int>(part_size(call, gemm));
  return given;
}

void Split::add_parts(const Arguments& given, const Epilogue& epilogue) const {
  if (count == 1) return;
  epilogue.launch(1, {static_cast<unsigned>(ceil_div(given.part_size / 4, adding_threads / lanes()))}, &given);
}

}  // namespace kiln::detail::product
