#include "replay/replay_methods.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "codec/format.h"
#include "gifts/allocation.h"
#include "replay/replay_function.h"

namespace oxcart {
namespace {

// A call's arguments, by their parameters' positions. One that is left out reads as None.
class MethodArguments {
 public:
  MethodArguments(Tree tree, const Function& function,
                  std::initializer_list<std::string_view> names, std::size_t required)
      : tree_(std::move(tree)), names_(names.begin(), names.end()), nodes_(names.size()) {
    const auto refusal = [&](std::string_view why, std::string_view name) {
      return rpc::Error::remote("TypeError",
                                fmt::format("{}() {} '{}'", function.name(), why, name), {});
    };
    const std::span<const TreeNode> nodes = tree_.structure.nodes();
    std::size_t position = 0;
    for (std::size_t child = 1; child < nodes.size(); child = nodes[child].end, ++position) {
      const std::string_view key = nodes[child].key;
      const std::size_t parameter =
          key.starts_with(static_cast<char>(Tag::kString))
              ? std::ranges::find(names, describe_key(key)) - names.begin()
              : position;
      if (parameter >= names.size())
        throw refusal("got the unexpected argument", describe_key(key));
      if (std::exchange(nodes_[parameter], child) != 0) {
        throw refusal("got multiple values for the argument", names_[parameter]);
      }
    }
    for (std::size_t i = 0; i < required; ++i) {
      if (nodes_[i] == 0) throw refusal("is missing the argument", names_[i]);
    }
  }

  ReplayArgument operator[](std::size_t parameter) const {
    static const Tree& none = *new Tree{{}, {Value()}};  // A worker may outlast `main`.
    return {nodes_[parameter] != 0 ? tree_ : none, nodes_[parameter]};
  }

  template <typename T>
  T get(std::size_t parameter) const {
    const ReplayArgument argument = (*this)[parameter];
    return detail::read<T>(detail::Subtree(argument.tree, names_[parameter], argument.node));
  }

  // A whole float counts too, as it does in Python's own `sample`.
  std::int64_t integer(std::size_t parameter) const {
    const auto number = get<double>(parameter);
    const bool is_whole = std::abs(number) < 0x1p53 && number == std::trunc(number);
    return is_whole ? static_cast<std::int64_t>(number) : get<std::int64_t>(parameter);
  }

  Duration timeout(std::size_t parameter) const {
    constexpr double kCentury = 3.2e9;
    const double seconds = get<std::optional<double>>(parameter).value_or(kCentury);
    if (std::isnan(seconds)) throw std::invalid_argument("timeout must be a number, not nan");
    if (seconds >= kCentury) return Duration::max();
    return std::chrono::ceil<Duration>(std::chrono::duration<double>(std::max(seconds, 0.0)));
  }

 private:
  Tree tree_;
  InlinedVector<std::string_view, 3> names_;
  InlinedVector<std::size_t, 3> nodes_;  // 0 for one that is left out.
};

// A large array is a gift, so on this host it is gathered into the memory that its caller reads.
Array array_for(rpc::Node& node, const std::string& caller, ArrayKind kind, const DType& dtype,
                ShapeView sizes) {
  const std::size_t bytes = checked_nbytes(sizes, dtype.itemsize);
  if (bytes < kSmallestBlock) return Array::empty(kind, dtype, sizes);
  Buffer buffer = Allocation::buffer_for(node.allocate(caller, bytes), caller);
  Allocation::of(buffer)->state = Allocation::State::kGiven;
  return Array::in(kind, dtype, sizes, std::move(buffer));
}

Tree as_named_tuple(Sample<> sample) {
  TreeBuilder out;
  out.open(NodeKind::kNamedTuple, 3, "oxcart:Sample");
  out.text_key("data");
  out.copy(sample.data, 0);
  out.text_key("ids");
  out.leaf(std::move(sample.ids));
  out.text_key("weights");
  out.leaf(std::move(sample.weights));
  return std::move(out).finish();
}

}  // namespace

std::vector<Definition> replay_methods(const std::shared_ptr<ReplayTable>& table,
                                       const std::string& prefix, rpc::Node& node) {
  // Each function keeps the table and the node alive, for as long as it has calls.
  ReplayTable& replay = *table;
  const auto add = [&replay](Tree tree, const Function& function, const rpc::Request&) {
    const MethodArguments given(std::move(tree), function, {"tree", "priority", "timeout"}, 1);
    const Duration timeout = given.timeout(2);
    return ReplayCall{[&replay, insertion = replay.check_add(given[0], given[1])] {
                        return replay.try_add(insertion) ? std::optional(Tree{{}, {Value()}})
                                                         : std::nullopt;
                      },
                      timeout};
  };
  const auto sample = [&replay, &node](Tree tree, const Function& function,
                                       const rpc::Request& request) {
    const MethodArguments given(std::move(tree), function, {"n", "beta", "timeout"}, 1);
    const std::int64_t n = given.integer(0);
    const double beta = given.get<std::optional<double>>(1).value_or(1);
    ReplayTable::check_sample(n, beta);
    const auto attempt = [&, n, beta]() -> std::optional<Tree> {
      const auto allocate = [&](ArrayKind kind, const DType& dtype, ShapeView sizes) {
        return array_for(node, request.caller(), kind, dtype, sizes);
      };
      auto drawn = replay.try_sample(n, beta, allocate, function.max_message_bytes());
      return drawn ? std::optional(as_named_tuple(std::move(*drawn))) : std::nullopt;
    };
    return ReplayCall{attempt, given.timeout(2)};
  };
  const auto update = [&replay](Tree tree, const Function& function, const rpc::Request&) {
    return ReplayCall{
        [&replay, given = MethodArguments(std::move(tree), function, {"ids", "priorities"}, 2)] {
          return Tree{{}, {Value(replay.update(given[0], given[1]))}};
        }};
  };
  const auto len = [&replay](Tree tree, const Function& function, const rpc::Request&) {
    const MethodArguments none(std::move(tree), function, {}, 0);
    return ReplayCall{[&replay] { return Tree{{}, {Value(replay.stats().size)}}; }};
  };
  return {ReplayFunction::define(prefix + "add", table, ReplayTable::kAdd, add),
          ReplayFunction::define(prefix + "sample", table, ReplayTable::kSample, sample),
          ReplayFunction::define(prefix + "update", table, std::nullopt, update),
          ReplayFunction::define(prefix + "len", table, std::nullopt, len)};
}

}  // namespace oxcart
