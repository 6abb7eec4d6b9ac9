#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "oxcart/rpc/options.h"
#include "protocol/frame.h"

namespace oxcart::rpc {

/// The functions that a server has, as it keeps them or as a caller has heard of them.
class FunctionList {
 public:
  struct Entry {
    bool operator==(const Entry&) const = default;

    QueueId queue = kOwnQueue;
    std::uint32_t min_calls = 0;  ///< See `ListedFunction`. Zero if there is no such function.
    std::uint32_t workers = 1;    ///< Only the server knows it.
  };

  /// What one frame says: each of these functions has this entry from now on.
  struct Change {
    static Change decode(const Frame& frame);
    FrameHeader header() const;

    Entry entry;
    std::string names{};  ///< Each after its length.
  };

  /// These two return what callers must be told.
  std::vector<Change> add(std::span<const ListedFunction> functions);
  std::vector<Change> remove(std::string_view function);
  /// The whole list. Even an empty one takes a change, which shows that there is a list.
  std::vector<Change> all() const;

  /// Throws `ProtocolError`.
  void apply(const Change& change);
  /// A function that is missing may be about to be added, to any queue.
  Entry find(std::string_view function) const;

 private:
  std::map<std::string, Entry, std::less<>> entries_;
  QueueId last_queue_ = kOwnQueue;
};

}  // namespace oxcart::rpc
