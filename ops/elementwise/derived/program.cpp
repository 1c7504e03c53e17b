// No compiler is at hand for the CPU. So a block of elements goes through one primitive after another, each by the
// vectorised loop of its own op, and stays in the cache meanwhile.
#include "elementwise/derived/program.h"

#include <cmath>
#include <memory>
#include <set>

#include "elementwise/short_rows.h"

namespace kiln::detail::derived {
namespace {

std::string literal_for(double value) {
  if (std::isnan(value)) return "__builtin_nanf(\"\")";
  if (std::isinf(value)) return value > 0 ? "math::infinity<T>()" : "-math::infinity<T>()";
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out << "T(" << std::hexfloat << value << ')';
  return out.str();
}

/// A functor's text is also that of a lambda, so each primitive brings its own.
std::string source_of(const Expression& function) {
  const auto name = [](int node) { return 'v' + std::to_string(node); };
  std::string text;
  for (int i = 0; i < std::ssize(function.operands); ++i) text += concat(i == 0 ? "(T " : ", T ", name(i));
  text += ") {\n";
  std::set<const Primitive*> defined;
  for (const int place : function.graph.needed_for(function.result)) {
    const auto& [primitive, operands, constant] = function.graph[place];
    if (constant) text += concat("const T ", name(place), " = ", literal_for(*constant), ";\n");
    if (primitive == nullptr) continue;
    if (defined.insert(primitive).second)
      text += concat("const auto f_", primitive->name, " = []", primitive->source, ";\n");
    text += concat("const T ", name(place), " = f_", primitive->name);
    for (size_t i = 0; i < operands.size(); ++i) text += concat(i == 0 ? "(" : ", ", name(operands[i]));
    text += ");\n";
  }
  return concat(text, "return ", name(function.result), ";\n}");
}

class BlockProgram {
 public:
  explicit BlockProgram(const Expression& function) : source_(source_of(function)) {
    const Graph& graph = function.graph;
    const std::vector<int> nodes = graph.needed_for(function.result);
    std::vector<int> last_use(graph.size()), unused;
    for (const int node : nodes) {
      for (const int operand : graph[node].operands) last_use[operand] = node;
    }
    std::vector<Place> places(graph.size());
    for (const int node : nodes) {
      if (graph[node].primitive == nullptr) {
        places[node] = graph[node].constant ? add_constant(*graph[node].constant) : Place{Place::In::operands, node};
        continue;
      }
      if (unused.empty()) unused.push_back(buffers_++);
      places[node] = node == function.result ? Place{} : Place{Place::In::buffers, unused.back()};
      unused.pop_back();
      Step& step = add_step(*graph[node].primitive, places[node]);
      for (const int operand : graph[node].operands) {
        step.operands.push_back(places[operand]);
        if (places[operand].in != Place::In::buffers || last_use[operand] != node) continue;
        unused.push_back(places[operand].index);
        last_use[operand] = 0;
      }
    }
    if (steps_.empty()) add_step(*find_primitive("mul"), {}).operands = {places[function.result], add_constant(1)};
    require(buffers_ * line_bytes <= room_bytes, "this derivative is too large: it holds ", buffers_,
            " values at once");
  }

  const char* source() const { return source_.c_str(); }

  void run(const ElementwiseLoop& loop) const {
    run_in_buffers(loop, [this, dtype = loop.compute](void* out, const void* const* in, int64_t count) {
      dtype == DType::f64 ? run_block(doubles_, out, in, count) : run_block(floats_, out, in, count);
    });
  }

 private:
  static constexpr int64_t room_bytes = 1 << 16, line_bytes = 64;

  /// Where a node's values lie.
  struct Place {
    enum class In { output, operands, constants, buffers };

    In in = In::output;
    int index = 0;
  };

  struct Step {
    const Primitive* primitive;
    LoopFunction run;  // empty if the primitive has no op
    Place result;
    std::vector<Place> operands = {};
  };

  Step& add_step(const Primitive& primitive, Place result) {
    steps_.push_back({&primitive, primitive.is_op ? defined_functor(find_op(primitive.name)).run : nullptr, result});
    return steps_.back();
  }

  Place add_constant(double value) {
    doubles_.insert(doubles_.end(), elementwise_block, value);
    floats_.insert(floats_.end(), elementwise_block, static_cast<float>(value));
    return {Place::In::constants, static_cast<int>(std::ssize(floats_) / elementwise_block) - 1};
  }

  template <class T>
  static void run_one_by_one(const Primitive& primitive, const ElementwiseLoop& loop) {
    for (int64_t i = 0; i < loop.count; ++i) {
      double operands[max_operands] = {};
      for (int k = 0; k < loop.arity; ++k) operands[k] = static_cast<const T*>(loop.in[k].data)[i];
      static_cast<T*>(loop.out.data)[i] = static_cast<T>(primitive.apply(operands));
    }
  }

  template <class T>
  void run_block(const std::vector<T>& constants, void* out, const void* const* in, int64_t count) const {
    constexpr int64_t size = sizeof(T);
    alignas(line_bytes) T room[room_bytes / size];
    const int64_t piece =
        std::min(elementwise_block, room_bytes / line_bytes / std::max(buffers_, 1) * line_bytes / size);
    ElementwiseLoop loop;
    loop.rank = 1;
    loop.compute = loop.out.dtype = dtype_of<T>;
    loop.out.strides[0] = 1;
    std::ranges::fill(loop.in, loop.out);
    for (int64_t done = 0; done < count; done += piece) {
      const auto address = [&](Place place) -> const T* {
        switch (place.in) {
          case Place::In::output: return static_cast<T*>(out) + done;
          case Place::In::operands: return static_cast<const T*>(in[place.index]) + done;
          case Place::In::constants: return &constants[place.index * elementwise_block];
          default: return room + place.index * piece;
        }
      };
      loop.count = loop.sizes[0] = std::min(piece, count - done);
      for (const Step& step : steps_) {
        loop.arity = step.primitive->arity;
        loop.out.data = const_cast<T*>(address(step.result));
        for (int k = 0; k < loop.arity; ++k) loop.in[k].data = const_cast<T*>(address(step.operands[k]));
        step.run != nullptr ? step.run(loop) : run_one_by_one<T>(*step.primitive, loop);
      }
    }
  }

  std::string source_;
  std::vector<Step> steps_;
  std::vector<double> doubles_;  // a block of each constant
  std::vector<float> floats_;
  int buffers_ = 0;
};

}  // namespace

DefinedFunctor as_functor(const Expression& function) {
  const auto program = std::make_shared<const BlockProgram>(function);
  return {{program->source(), Domain::floating, static_cast<int>(function.operands.size())},
          [program](const ElementwiseLoop& loop) { program->run(loop); }};
}

}  // namespace kiln::detail::derived
