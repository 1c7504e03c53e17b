// The instructions have the names that Python's pickletools gives them.
#include "pickle.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>
#include <utility>

#include "kiln/kernel/require.h"
#include "src/text.h"

namespace kiln::detail::pickle {
namespace {

constexpr const char* pickle_damage = "torch.save's pickle is damaged: ";
constexpr size_t longest_global = 200;

}  // namespace

// The buffer grows only as bytes arrive, whatever a length claims.
std::string_view Reader::take(uint64_t bytes) {
  require(bytes <= max_bytes - position_, "torch.save's pickle, which holds all but the tensors' elements, may have ",
          max_bytes, " bytes at most");
  while (buffer_.size() < position_ + bytes) {
    const size_t had = buffer_.size();
    buffer_.resize(had + std::clamp<size_t>(had, 1 << 12, 1 << 20));
    buffer_.resize(had + source_(buffer_.data() + had, buffer_.size() - had));
    require(buffer_.size() > had, "the file is cut short: torch.save's pickle ends after ", had, " bytes");
  }
  return std::string_view(buffer_).substr(std::exchange(position_, position_ + bytes), bytes);
}

class Reader::Machine {
 public:
  explicit Machine(Reader& reader) : reader_(reader) {}

  const Value& run() {
    for (uint64_t code = number(1); code != '.'; code = number(1)) {  // STOP
      require(++reader_.instructions_ <= max_instructions, "torch.save's pickle may have ", max_instructions,
              " instructions at most; save long lists of numbers as tensors");
      if (!push_constant(code) && !build_container(code) && !move_values(code) && !note_object(code)) refuse(code);
    }
    return *pop();
  }

 private:
  bool push_constant(uint64_t code) {
    switch (code) {
      case 'N': push({Kind::none}); break;                                      // NONE
      case 0x88: push({Kind::boolean, 1}); break;                               // NEWTRUE
      case 0x89: push({Kind::boolean, 0}); break;                               // NEWFALSE
      case 'K': push({Kind::integer, static_cast<int64_t>(number(1))}); break;  // BININT1
      case 'M': push({Kind::integer, static_cast<int64_t>(number(2))}); break;  // BININT2
      case 'J': push_signed(4); break;                                          // BININT
      case 0x8a: push_signed(number(1)); break;                                 // LONG1
      case 0x8b: push_signed(number(4)); break;                                 // LONG4
      case 'I': push_decimal(line()); break;                                    // INT, from Python 2
      case 'G':                                                                 // BINFLOAT
        push({Kind::real, 0, std::bit_cast<double>(__builtin_bswap64(number(8)))});
        break;
      case 0x8c:                                // SHORT_BINUNICODE
      case 'U': push_text(number(1)); break;    // SHORT_BINSTRING
      case 'X':                                 // BINUNICODE
      case 'T': push_text(number(4)); break;    // BINSTRING
      case 0x8d: push_text(number(8)); break;   // BINUNICODE8
      case 'C': push_bytes(number(1)); break;   // SHORT_BINBYTES
      case 'B': push_bytes(number(4)); break;   // BINBYTES
      case 0x8e:                                // BINBYTES8
      case 0x96: push_bytes(number(8)); break;  // BYTEARRAY8
      default: return false;
    }
    return true;
  }

  bool build_container(uint64_t code) {
    switch (code) {
      case '}': push({Kind::dict}); break;                                       // EMPTY_DICT
      case ']':                                                                  // EMPTY_LIST
      case 0x8f: push({Kind::list}); break;                                      // EMPTY_SET
      case ')': push({Kind::tuple}); break;                                      // EMPTY_TUPLE
      case 0x85:                                                                 // TUPLE1
      case 0x86:                                                                 // TUPLE2
      case 0x87: push({.kind = Kind::tuple, .items = pop(code - 0x84)}); break;  // TUPLE3
      case 't': push({.kind = Kind::tuple, .items = pop_to_mark()}); break;      // TUPLE
      case 0x91: push({.kind = Kind::list, .items = pop_to_mark()}); break;      // FROZENSET
      case 'a': extend(Kind::list, pop(1)); break;                               // APPEND
      case 'e':                                                                  // APPENDS
      case 0x90: extend(Kind::list, pop_to_mark()); break;                       // ADDITEMS
      case 's': extend(Kind::dict, pop(2)); break;                               // SETITEM
      case 'u': extend(Kind::dict, pop_to_mark()); break;                        // SETITEMS
      default: return false;
    }
    return true;
  }

  bool move_values(uint64_t code) {
    switch (code) {
      case 0x80: require(number(1) <= 5, "torch.save's pickle has a protocol later than 5"); break;  // PROTO
      case 0x95: number(8); break;                                                                   // FRAME
      case '(': marks_.push_back(stack_.size()); break;                                              // MARK
      case '0': pop(); break;                                                                        // POP
      case '1': pop_to_mark(); break;                                                                // POP_MARK
      case 'q': remember(number(1)); break;                                                          // BINPUT
      case 'r': remember(number(4)); break;                                                          // LONG_BINPUT
      case 0x94: remember(memo_.size()); break;                                                      // MEMOIZE
      case 'h': recall(number(1)); break;                                                            // BINGET
      case 'j': recall(number(4)); break;                                                            // LONG_BINGET
      default: return false;
    }
    return true;
  }

  bool note_object(uint64_t code) {
    switch (code) {
      case 'c': {  // GLOBAL
        const std::string module = line();
        push_global(module, line());
        break;
      }
      case 0x93: {  // STACK_GLOBAL
        const std::vector<Value*> parts = pop(2);
        push_global(parts[0]->text, parts[1]->text);
        break;
      }
      case 0x92: pop(); [[fallthrough]];  // NEWOBJ_EX, whose keywords no tensor has
      case 0x81:                          // NEWOBJ
      case 'R': {                         // REDUCE
        const std::vector<Value*> parts = pop(2);
        push({.kind = Kind::call, .callee = parts[0], .arguments = parts[1]});
        break;
      }
      case 'b': {  // BUILD
        const Value* state = pop();
        top()->state = state;
        break;
      }
      case 'Q':  // BINPERSID
        push({.kind = Kind::persistent, .arguments = pop()});
        reader_.persistents_.push_back(top());
        break;
      default: return false;
    }
    return true;
  }

  [[noreturn]] void refuse(uint64_t code) const {
    const std::vector<const Value*>& named = reader_.globals_;
    fail("torch.save's pickle is damaged, or has a protocol before 2: at byte ", reader_.position_ - 1,
         " it has the instruction 0x", std::hex, code, named.empty() ? "" : ", after " + excerpt(named.back()->text));
  }

  uint64_t number(size_t bytes) {
    uint64_t value = 0;
    std::memcpy(&value, reader_.take(bytes).data(), bytes);
    return value;
  }

  std::string line() {
    std::string text;
    for (char c = reader_.take(1)[0]; c != '\n'; c = reader_.take(1)[0]) {
      text += c;
      require(text.size() <= longest_global, pickle_damage, "a name has no end");
    }
    return text;
  }

  void push(Value value) { stack_.push_back(&reader_.values_.emplace_back(std::move(value))); }
  void push_text(uint64_t bytes) { push({.kind = Kind::text, .text = std::string(reader_.take(bytes))}); }

  void push_bytes(uint64_t bytes) {
    reader_.take(bytes);
    push({Kind::bytes});
  }

  void push_signed(uint64_t bytes) {
    if (bytes > sizeof(int64_t)) return push_bytes(bytes);
    const uint64_t unused_bits = (64 - 8 * bytes) % 64;
    push({Kind::integer, static_cast<int64_t>(number(bytes) << unused_bits) >> unused_bits});
  }

  void push_decimal(const std::string& text) {
    int64_t value = 0;
    const bool fits = std::from_chars(text.data(), text.data() + text.size(), value).ec == std::errc();
    push({fits ? Kind::integer : Kind::bytes, value});
  }

  // Protocol 2 gives Python 2's name of the module "builtins".
  void push_global(std::string_view module, std::string_view name) {
    std::string text(module == "__builtin__" ? "builtins" : module.substr(0, longest_global));
    push({.kind = Kind::global, .text = text.append(".").append(name.substr(0, longest_global))});
    reader_.globals_.push_back(top());
  }

  void expect_values(size_t count) const {
    require(stack_.size() - (marks_.empty() ? 0 : marks_.back()) >= count, pickle_damage, "at byte ", reader_.position_,
            " it uses a value that is not there");
  }

  Value* top() const {
    expect_values(1);
    return stack_.back();
  }

  Value* pop() { return pop(1).front(); }

  std::vector<Value*> pop(size_t count) {
    expect_values(count);
    std::vector<Value*> values(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return values;
  }

  std::vector<Value*> pop_to_mark() {
    require(!marks_.empty(), pickle_damage, "at byte ", reader_.position_, " it ends a sequence that has no start");
    std::vector<Value*> values = pop(stack_.size() - marks_.back());
    marks_.pop_back();
    return values;
  }

  void extend(Kind kind, const std::vector<Value*>& items) {
    Value& container = *top();
    require((container.kind == kind || container.kind == Kind::call) && (kind == Kind::list || items.size() % 2 == 0),
            pickle_damage, "at byte ", reader_.position_, " it adds to what cannot hold that");
    container.items.insert(container.items.end(), items.begin(), items.end());
  }

  // Python numbers the values that it may need again from 0 or 1, so the memo needs no more room than that.
  void remember(uint64_t index) {
    require(index <= reader_.instructions_, pickle_damage, "it gives a value the number ", index);
    if (index >= memo_.size()) memo_.resize(index + 1);
    memo_[index] = top();
  }

  void recall(uint64_t index) {
    require(index < memo_.size() && memo_[index] != nullptr, pickle_damage, "no value has the number ", index);
    stack_.push_back(memo_[index]);
  }

  Reader& reader_;
  std::vector<Value*> stack_, memo_;
  std::vector<size_t> marks_;
};

const Value& Reader::next() { return Machine(*this).run(); }

}  // namespace kiln::detail::pickle
