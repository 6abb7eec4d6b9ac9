#pragma once

#include <cstddef>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <utility>

#include "oxcart/detail/coroutine.h"
#include "oxcart/rpc/item_reader.h"

namespace oxcart {

/// A streaming call whose items are trees. `Stream<T>` and Python's `Stream` only add their
/// language's types and threads to it.
class TreeStream {
 public:
  /// `check_can_wait` is as for `TreeFuture`.
  TreeStream(rpc::ItemReader reader, DecodeRules rules, std::function<void()> check_can_wait);

  /// Waits until an item has come, or the call has ended.
  void wait(Interrupt interrupt = nullptr) const;
  // See `rpc::ItemReader` for these two.
  void on_ready(std::function<void()> callback) const;
  void stop_waiting() const;
  /// Returns false if it would have to wait. Otherwise it sets `item` to the next one, or to
  /// nothing after the last. It throws the call's error after the items, and a handler's own only
  /// once.
  bool try_next(std::optional<Tree>& item) const;
  /// Cancels the call. It then has no more items.
  void close() const;

 private:
  struct Reader;

  std::shared_ptr<Reader> reader_;
};

/// The items of a streaming call, once each and in order. Copies refer to the same call, any thread
/// may use them, and the call is cancelled when the last one goes. It also has `close`.
template <typename T = Tree>
class Stream : public TreeStream {
 public:
  explicit Stream(TreeStream stream) : TreeStream(std::move(stream)) {}

  /// Waits for the next item, for up to the call's timeout. Returns nothing after the last. Throws
  /// the call's `Error`, or an `EncodeError` if the item is no `T`.
  std::optional<T> next() const {
    std::optional<Tree> item;
    while (!try_next(item)) wait();
    if (!item) return std::nullopt;
    return std::optional<T>(std::in_place, detail::result_as<T>(std::move(*item)));
  }

  class Iterator {
   public:
    using value_type = T;
    using difference_type = std::ptrdiff_t;

    explicit Iterator(const Stream& stream) : stream_(&stream), item_(stream.next()) {}

    T& operator*() const { return item_.value(); }
    Iterator& operator++() {
      item_ = stream_->next();
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t /*end*/) const { return !item_; }

   private:
    const Stream* stream_;
    mutable std::optional<T> item_;
  };

  Iterator begin() const { return Iterator(*this); }
  std::default_sentinel_t end() const { return {}; }
};

}  // namespace oxcart
