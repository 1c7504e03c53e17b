#include "elementwise/derived/expressions.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

#include "kiln/kernel/require.h"

namespace kiln::detail::derived {
namespace {

bool is_among(std::string_view word, std::string_view words) {
  return concat(' ', words, ' ').find(concat(' ', word, ' ')) != std::string::npos;
}

bool is_in_word(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_'; }

bool starts_number(std::string_view text) {
  return text.find_first_of("0123456789") == (text.starts_with('.') ? 1U : 0U);
}

/// A name is one token with its namespaces, and a number with its exponent and suffix.
size_t token_length(std::string_view text) {
  const bool is_number = starts_number(text);
  const std::string_view exponents = text.starts_with("0x") || text.starts_with("0X") ? "pP" : "eE";
  size_t length = 0;
  for (; length < text.size(); ++length) {
    const char letter = text[length];
    if (is_number) {
      const bool is_sign = (letter == '+' || letter == '-') && exponents.find(text[length - 1]) != std::string::npos;
      if (!is_in_word(letter) && letter != '.' && letter != '\'' && !is_sign) break;
    } else if (text.substr(length, 2) == "::") {
      ++length;
    } else if (!is_in_word(letter)) {
      break;
    }
  }
  if (length > 0) return length;
  return is_among(text.substr(0, 2), "<= >= == != && || ++ -- += -= *= /= %= << >> ->") ? 2 : 1;
}

/// Of a binary operator, from 1 for the loosest; 0 for any other token.
int precedence_of(std::string_view token) {
  constexpr std::string_view levels[] = {"|| or", "&& and", "|", "^", "&", "== !=", "< <= > >=", "+ -", "* / %"};
  const auto* const level = std::ranges::find_if(levels, [&](std::string_view all) { return is_among(token, all); });
  return level != std::end(levels) ? static_cast<int>(level - levels) + 1 : 0;
}

}  // namespace

ExpressionReader::ExpressionReader(Graph& graph, std::string_view text, bool is_formula)
    : graph_(graph), is_formula_(is_formula) {
  while (!text.empty()) {
    const size_t length = token_length(text);
    if (text[0] != ' ') tokens_.push_back(text.substr(0, length));
    text.remove_prefix(length);
  }
}

Value ExpressionReader::formula(Graph& graph, const char* text, const std::vector<Value>& values) {
  constexpr std::string_view names[] = {"a", "b", "c", "y", "d"};
  ExpressionReader reader(graph, text, true);
  for (size_t i = 0; i < values.size(); ++i)
    reader.path_.variables.push_back({names[i], values[i].type, {values[i].node}});
  return reader.expression();
}

bool ExpressionReader::accept(std::string_view token) {
  const bool is_next = peek() == token;
  next_ += is_next ? 1 : 0;
  return is_next;
}

void ExpressionReader::expect(std::string_view token) {
  if (!accept(token)) refuse(concat('`', peek(), "` is not supported here"));
}

void ExpressionReader::refuse(const std::string& what) const {
  const std::string_view rest(tokens_[std::min(next_, tokens_.size() - 1)].begin(), tokens_.back().end());
  fail(what, ", at `", rest.substr(0, std::min<size_t>(rest.find(';'), 60)), '`');
}

std::optional<Type> ExpressionReader::accept_type() {
  const std::string_view name = peek().substr(peek().starts_with("std::") ? 5 : 0);
  if (!is_among(name, "T float double int long int32_t int64_t bool")) return {};
  ++next_;
  return name == "bool" ? Type::boolean : is_among(name, "T float double") ? Type::floating : Type::integer;
}

Variable* ExpressionReader::next_variable() {
  const auto found = std::find_if(path_.variables.rbegin(), path_.variables.rend(),
                                  [&](const Variable& variable) { return variable.name == peek(); });
  return found != path_.variables.rend() ? &*found : nullptr;
}

size_t ExpressionReader::take_element(const Variable& variable) {
  const size_t start = next_++;
  if (!accept("[")) return 0;
  const double index = graph_[expression().node].constant.value_or(-1);
  expect("]");
  if (index >= 0 && index < static_cast<double>(variable.elements.size())) return static_cast<size_t>(index);
  if (!path_.is_taken()) return 0;
  next_ = start;
  refuse("an index depends on the operands, or is outside its array");
}

int ExpressionReader::converted(Value value, Type type) {
  if (type >= value.type) return value.node;
  return formula(graph_, type == Type::boolean ? "a != 0" : "trunc(a)", {value}).node;
}

Value ExpressionReader::expression() {
  const Value first = binary(1);
  if (!accept("?")) return first;
  const int condition = converted(first, Type::boolean), outer = path_.condition;
  path_.condition = graph_.both(outer, condition);
  const Value a = expression();
  expect(":");
  path_.condition = graph_.both(outer, graph_.opposite(condition));
  const Value b = expression();
  path_.condition = outer;
  return {graph_.where(condition, a.node, b.node), std::max(a.type, b.type)};
}

Value ExpressionReader::binary(int lowest_precedence) {
  Value value = unary();
  for (int precedence = 0; (precedence = precedence_of(peek())) >= lowest_precedence;) {
    const std::string_view symbol = take();
    value = combined(symbol, value, binary(precedence + 1));
  }
  return value;
}

Value ExpressionReader::combined(std::string_view symbol, Value a, Value b) {
  const Type type = std::max({a.type, b.type, Type::integer});
  if (is_among(symbol, "& | ^") && std::max(a.type, b.type) != Type::boolean)
    fail('`', symbol, "` works on the bits of a number");
  if (is_among(symbol, "&& and & || or |")) {
    const int left = converted(a, Type::boolean), right = converted(b, Type::boolean);
    return {is_among(symbol, "&& and &") ? graph_.both(left, right) : graph_.either(left, right), Type::boolean};
  }
  if (symbol[0] == '>') std::swap(a, b);
  if (is_among(symbol, "== != ^ < <= > >=")) {
    const char* const name = symbol == "==" ? "eq" : is_among(symbol, "!= ^") ? "ne" : symbol.size() == 1 ? "lt" : "le";
    return {graph_.apply(name, {a.node, b.node}), Type::boolean};
  }
  constexpr const char* names[] = {"add", "sub", "mul", "div", "fmod"};
  const int node = graph_.apply(names[std::string_view("+-*/%").find(symbol)], {a.node, b.node});
  return {symbol == "/" ? converted({node, Type::floating}, type) : node, type};
}

Value ExpressionReader::unary() {
  if (accept("!") || accept("not")) return {graph_.opposite(converted(unary(), Type::boolean)), Type::boolean};
  if (accept("+")) return combined("+", {Graph::zero, Type::integer}, unary());
  if (accept("-")) {
    const Value value = unary();
    if (value.type != Type::floating) return combined("-", {Graph::zero, Type::integer}, value);  // never -0
    return {graph_.apply("neg", {value.node}), Type::floating};
  }
  if (!accept("(")) return primary();
  if (peek(1) == ")") {
    if (const std::optional<Type> type = accept_type()) {
      expect(")");
      return {converted(unary(), *type), *type};
    }
  }
  const Value value = expression();
  expect(")");
  return value;
}

Value ExpressionReader::primary() {
  if (starts_number(peek())) return number();
  if (peek() == "true" || peek() == "false") return {take() == "true" ? Graph::one : Graph::zero, Type::boolean};
  if (const Variable* const variable = next_variable())
    return {variable->elements[take_element(*variable)], variable->type};
  if (const std::optional<Type> type = accept_type()) return in_parentheses(*type);
  if (accept("static_cast")) {
    expect("<");
    const std::optional<Type> type = accept_type();
    expect(">");
    return in_parentheses(*type);
  }
  if (peek() == "[") refuse("a lambda is not supported");
  if (peek().empty() || (!is_in_word(peek()[0]) && !peek().starts_with("::"))) expect("a value");
  return call();
}

Value ExpressionReader::in_parentheses(Type type) {
  const bool has_braces = accept("{");
  if (!has_braces) expect("(");
  const int node = peek() == "}" || peek() == ")" ? Graph::zero : converted(expression(), type);
  expect(has_braces ? "}" : ")");
  return {node, type};
}

Value ExpressionReader::number() {
  std::string text(peek());
  std::erase(text, '\'');
  const bool is_hex = text.starts_with("0x") || text.starts_with("0X");
  const bool is_floating = text.find_first_of(is_hex ? "pP" : ".eE") != std::string::npos;
  double value = 0;
  const auto [end, error] = std::from_chars(text.data() + (is_hex ? 2 : 0), text.data() + text.size(), value,
                                            is_hex ? std::chars_format::hex : std::chars_format::general);
  const std::string_view suffix = end;
  const bool is_octal = !is_floating && !is_hex && text[0] == '0' && value != 0;
  if (error != std::errc() || is_octal || suffix.find_first_not_of("fFlL") != std::string::npos)
    refuse("this form of number is not supported");
  ++next_;
  if (suffix == "f" || suffix == "F") value = static_cast<float>(value);
  return {graph_.constant(value), is_floating ? Type::floating : Type::integer};
}

/// Empty unless the name is certain to mean a function of <cmath> or of kiln::math, and not one from the user's file.
std::string_view ExpressionReader::function_named(const std::string& name) const {
  std::string_view rest = name;
  const auto drop = [&](std::string_view prefix) {
    const bool has_it = rest.starts_with(prefix);
    rest.remove_prefix(has_it ? prefix.size() : 0);
    return has_it;
  };
  if (is_formula_) return rest;
  drop("::");
  drop("kiln::");
  if (drop("math::")) return rest;
  const bool is_standard = drop("std::");
  if (rest.ends_with('f') && !is_among(rest, "erf isinf")) rest.remove_suffix(1);
  if (rest == "round") return "round_away";
  if (!is_standard && is_among(rest, "min max clamp")) return {};
  return is_among(rest, "add sub mul div neg eq ne lt le where minimum maximum sign sigmoid polygamma is_nan") ? ""
                                                                                                               : rest;
}

Value ExpressionReader::call() {
  const size_t start = next_;
  const std::string name(take());
  const bool is_nan = name.starts_with("__builtin_nan");  // these three are what NAN, INFINITY and HUGE_VAL expand to
  if (is_nan || name.starts_with("__builtin_inf") || name.starts_with("__builtin_huge_val") ||
      name.ends_with("math::infinity")) {
    while (take() != ")") continue;
    return {graph_.constant(is_nan ? NAN : INFINITY), Type::floating};
  }

  const std::string_view function = function_named(name);
  const Primitive* const primitive = find_primitive(function);
  const Shorthand* const shorthand = find_shorthand(function);
  if (primitive == nullptr && shorthand == nullptr) {
    next_ = start;
    refuse(concat('`', name, "` is not a variable of the functor, a macro, or a function of math:: or <cmath>"));
  }
  std::optional<Type> type;
  if (accept("<")) {
    type = accept_type();
    expect(">");
  }
  expect("(");
  std::vector<Value> arguments;
  std::vector<int> nodes;
  Type common = Type::integer;
  do {
    const Value given = expression();
    arguments.push_back(type ? Value{converted(given, *type), *type} : given);
    nodes.push_back(arguments.back().node);
    common = std::max(common, arguments.back().type);
  } while (accept(","));
  expect(")");
  if (std::ssize(nodes) != (primitive != nullptr ? primitive->arity : shorthand->arity)) {
    next_ = start;
    refuse(concat('`', name, "` of ", nodes.size(), " arguments is not supported"));
  }
  const Value result = primitive != nullptr ? Value{graph_.apply(function, nodes), Type::floating}
                                            : formula(graph_, shorthand->expression, arguments);
  if (is_among(function, "abs min max clamp")) return {result.node, common};
  return {result.node, result.type == Type::boolean ? Type::boolean : Type::floating};
}

int read_formula(Graph& graph, const char* text, const std::array<int, 5>& values) {
  std::vector<Value> typed;
  typed.reserve(values.size());
  for (const int node : values) typed.push_back({node, Type::floating});
  return ExpressionReader::formula(graph, text, typed).node;
}

}  // namespace kiln::detail::derived
