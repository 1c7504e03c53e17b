// Runs a functor's statements with nodes in place of numbers. Both sides of an `if` run, and where they meet again each
// variable becomes a choice between its two values. A loop runs until its condition is false whatever the operands are.
#include <utility>

#include "elementwise/derived/expressions.h"
#include "kiln/kernel/require.h"

namespace kiln::detail::derived {
namespace {

/// How often the bodies of a functor's loops may run, all together.
constexpr int most_rounds = 256;

class FunctorReader : ExpressionReader {
 public:
  FunctorReader(Expression& function, std::string_view source)
      : ExpressionReader(function.graph, source, false), function_(function) {}

  void read() {
    expect("(");
    do operand();
    while (accept(","));
    expect(")");
    while (!peek().empty()) statement();
  }

 private:
  /// The paths that have left a loop, and those that wait for its next round.
  struct Loop {
    size_t variables;  // how many there are outside its body
    Path left = {Graph::zero}, continued = {Graph::zero};
  };

  void operand() {
    skip_qualifiers();
    expect("T");
    skip_qualifiers();
    const std::string_view name = peek() == "," || peek() == ")" ? "unnamed" : take();
    path_.variables.push_back({name, Type::floating, {static_cast<int>(function_.operands.size())}});
    function_.operands.emplace_back(name);
  }

  void skip_qualifiers() {
    while (accept("const") || accept("constexpr") || (peek() == "[" && peek(1) == "[")) {
      if (peek() != "[") continue;
      while (take() != "]") continue;  // an attribute
      expect("]");
    }
  }

  /// Splits off, and returns, the part of the path on which the condition is false.
  Path fork(int condition) {
    Path other = path_;
    other.condition = graph_.both(path_.condition, graph_.opposite(condition));
    path_.condition = graph_.both(path_.condition, condition);
    return other;
  }

  /// Both have the same variables.
  void join(Path& path, const Path& other) {
    if (!other.is_taken()) return;
    if (!path.is_taken()) path = other;
    for (size_t i = 0; i < path.variables.size(); ++i) {
      std::vector<int>& elements = path.variables[i].elements;
      for (size_t k = 0; k < elements.size(); ++k)
        elements[k] = graph_.where(path.condition, elements[k], other.variables[i].elements[k]);
    }
    path.condition = graph_.either(path.condition, other.condition);
  }

  void scoped_statement() {
    const size_t variables = path_.variables.size();
    statement();
    path_.variables.resize(variables);
  }

  void statement() {
    if (accept("{")) {
      const size_t variables = path_.variables.size();
      while (!accept("}")) statement();
      return path_.variables.resize(variables);
    }
    if (accept("if")) return branch();
    if (peek() == "for" || peek() == "while") return loop();
    if (accept("return")) {
      const int value = expression().node;
      function_.result = returns_ > 0 ? graph_.where(path_.condition, value, function_.result) : value;
      returns_ += path_.is_taken() ? 1 : 0;
      path_.condition = Graph::zero;
    } else if (peek() == "break" || peek() == "continue") {
      Path leaving = path_;
      leaving.variables.resize(loop_->variables);
      join(take() == "break" ? loop_->left : loop_->continued, leaving);
      path_.condition = Graph::zero;
    } else if ((peek() == "(" && peek(1) == "void") || (peek() == "using" && peek(1).starts_with("std::"))) {
      while (peek() != ";") take();  // they compute nothing
    } else {
      simple_statement();
    }
    expect(";");
  }

  void branch() {
    accept("constexpr");
    expect("(");
    const int before = path_.condition;
    Path other = fork(converted(expression(), Type::boolean));
    const std::pair sides(path_.condition, other.condition);
    expect(")");
    scoped_statement();
    std::swap(path_, other);
    if (accept("else")) scoped_statement();
    const bool none_left = sides == std::pair(other.condition, path_.condition);
    join(path_, other);
    if (none_left) path_.condition = before;
  }

  void loop() {
    const size_t start = next_, variables = path_.variables.size();
    const int before = path_.condition, returns = returns_;
    const bool is_for = take() == "for";
    expect("(");
    if (is_for) simple_statement();
    const bool is_over_array = accept(":");
    if (is_for && !is_over_array) expect(";");
    Loop rounds{path_.variables.size()};
    Loop* const outer = std::exchange(loop_, &rounds);
    const size_t head = next_;
    for (size_t count = 0; run_round(is_over_array ? next_element(count) : loop_condition(is_for)); ++count) {
      next_ = ++rounds_ > most_rounds ? start : head;
      if (next_ == head) continue;
      refuse(concat("its loops do not end within ", most_rounds,
                    " rounds whatever the operands are. Give them a constant bound, as in `i < 8 && i < n`"));
    }
    loop_ = outer;
    join(path_, rounds.left);
    path_.variables.resize(variables);
    if (returns_ == returns) path_.condition = before;
  }

  int loop_condition(bool is_for) {
    const int condition = peek() == ";" ? Graph::one : converted(expression(), Type::boolean);
    if (is_for) expect(";");
    return condition;
  }

  /// Puts an array's element in the variable that the loop has declared, and gives the condition that there is one.
  int next_element(size_t index) {
    const Variable* const array = next_variable();
    expect(array != nullptr ? array->name : "an array");
    if (index >= array->elements.size()) return Graph::zero;
    Variable& variable = path_.variables.back();
    if (is_auto_) variable.type = array->type;
    variable.elements = {converted({array->elements[index], array->type}, variable.type)};
    return Graph::one;
  }

  /// Reads on from a loop's condition to the end of its body, and tells whether any path is left for another round.
  bool run_round(int condition) {
    join(loop_->left, fork(condition));
    const size_t step = next_;
    for (int depth = 1; depth > 0; ++next_) depth += peek() == "(" ? 1 : peek() == ")" ? -1 : 0;
    const bool is_auto = is_auto_;
    scoped_statement();
    is_auto_ = is_auto;
    join(path_, std::exchange(loop_->continued, {Graph::zero}));
    if (!path_.is_taken()) return false;
    next_ = step;
    simple_statement();
    expect(")");
    return true;
  }

  /// A declaration, assignments, or nothing.
  void simple_statement() {
    if (peek() == ";" || peek() == ")") return;
    skip_qualifiers();
    const bool is_auto = accept("auto");
    const std::optional<Type> type = is_auto ? std::nullopt : accept_type();
    is_auto_ = is_auto;
    skip_qualifiers();
    do is_auto || type ? declare(type) : assign();
    while (accept(","));
  }

  void declare(std::optional<Type> type) {
    if (peek() == "&" || peek() == "&&" || peek() == "*" || peek() == "[") expect("a name");
    const std::string_view name = take();
    double count = 1;
    if (accept("[")) {
      if (peek() != "]") count = graph_[expression().node].constant.value_or(1);
      expect("]");
    }
    std::vector<Value> values;
    const bool has_equals = accept("=");
    if (accept("{")) {
      for (; !accept("}"); accept(",")) values.push_back(expression());
    } else if (has_equals || peek() == "(") {
      values.push_back(expression());
    }
    Variable variable{name, type.value_or(values.empty() ? Type::floating : values[0].type), {}};
    for (const Value& value : values) variable.elements.push_back(converted(value, variable.type));
    variable.elements.resize(std::max(values.size(), static_cast<size_t>(count)), Graph::zero);
    path_.variables.push_back(std::move(variable));
  }

  void assign() {
    const auto is_step = [](std::string_view token) { return token == "++" || token == "--"; };
    std::string_view symbol = is_step(peek()) ? take() : "";
    Variable* const variable = next_variable();
    if (variable == nullptr) refuse(concat('`', peek(), "` is not supported at the start of a statement"));
    int& element = variable->elements[take_element(*variable)];
    if (symbol.empty()) {
      if (!is_step(peek()) && !peek().ends_with('=')) expect("=");
      symbol = take();
    }
    Value value = is_step(symbol) ? Value{Graph::one, Type::integer} : expression();
    if (symbol != "=") value = combined(symbol.substr(0, 1), {element, variable->type}, value);
    element = converted(value, variable->type);
  }

  Expression& function_;
  Loop* loop_ = nullptr;  // the innermost
  int rounds_ = 0;
  int returns_ = 0;       // that some path has reached
  bool is_auto_ = false;  // whether the latest declaration left its type open
};

}  // namespace

Expression read_functor(std::string_view source) {
  Expression function;
  FunctorReader(function, source).read();
  return function;
}

}  // namespace kiln::detail::derived
