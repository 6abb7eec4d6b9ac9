#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "oxcart/state.h"
#include "state/slab.h"
#include "state/state_trees.h"

namespace oxcart {

/// The part of a store that one session or stream owns. One thread uses it at a time.
struct StateRows {
  explicit StateRows(std::vector<std::int64_t> taken)
      : slots(std::move(taken)), is_new(slots.size(), true) {}

  std::vector<std::int64_t> slots;
  std::vector<bool> is_new;  ///< For each slot: it holds the initial state.
  std::vector<Tree> items;   ///< Its item of each Each.
};

/// The state of all of a function's sessions or streams. Each leaf is a column: an array's rows are
/// in a `Slab`, an Each has an item for each owner, and any other value is the same for all.
/// Threads may use it at once for different owners, with no lock held.
class StateStore {
 public:
  /// Those of a batch, in the order of their rows.
  using Owners = std::span<StateRows* const>;

  /// A state that has been found to fit. It shares the arrays of the handler's result.
  struct Update {
    Tree state;
    std::vector<std::size_t> nodes;  ///< For each column.
  };

  /// With no `device`, each array is kept where it is. Throws `std::invalid_argument`.
  StateStore(const State& state, bool is_batched, std::optional<ArrayDevice> device);
  /// For states like that of this batch. Throws `BatchError`.
  StateStore(const Tree& batch, std::optional<ArrayDevice> device);

  /// Whether its state is one object for each session, and not one row for each slot.
  bool has_objects() const { return static_cast<bool>(make_); }

  /// The owners' state, for a worker on the GPU `device` or on the CPU. Fillers repeat the last row
  /// up to `rows`.
  Tree gather(Owners owners, std::int64_t rows, std::optional<ArrayDevice> device);
  /// Throws `BatchError`, which names the leaf, unless `state` is like what `gather` would give.
  Update check(Tree state, Owners owners, std::int64_t rows);
  /// Stores the update for the owners that `is_kept` marks.
  void scatter(const Update& update, Owners owners, const std::vector<bool>& is_kept);

 private:
  struct Column {
    std::unique_ptr<Slab> slab{};
    std::optional<std::size_t> item{};  // Its index in `StateRows::items`.
    Value value{};                      // That of a constant, or the initial one of an item.
  };

  void set_outline(const Tree& tree);
  void add_array(const Array& row, std::int64_t dim, std::optional<ArrayDevice> device);
  void add_item(Value initial = {});
  void add_item_of(const Column& column, const StateRows& owner, TreeBuilder& out) const;
  void check(const Column& column, const Tree& state, std::size_t node, std::size_t owners,
             std::int64_t rows) const;

  const bool is_batched_;
  const bool is_on_gpu_;  // It was given a device.
  std::function<Tree()> make_;
  Structure outline_;
  Structure loose_outline_;
  std::vector<Column> columns_;
  std::size_t item_count_ = 0;
  BufferPool buffers_;
};

}  // namespace oxcart
