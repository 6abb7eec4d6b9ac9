#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "oxcart/rpc/bound_link.h"
#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/error.h"
#include "oxcart/rpc/future.h"
#include "oxcart/rpc/item_reader.h"
#include "oxcart/rpc/message.h"
#include "oxcart/rpc/names.h"
#include "oxcart/rpc/observer.h"
#include "oxcart/rpc/options.h"
#include "oxcart/rpc/request.h"
#include "oxcart/rpc/signal.h"
#include "oxcart/rpc/stats.h"

namespace oxcart::rpc {

/// A named party that exchanges messages with others. Any thread may call any method.
class Node {
 public:
  Node(NodeOptions options, std::shared_ptr<Service> service);
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  ~Node();

  const std::string& name() const;
  /// True in a forked child, where the node has no threads or sockets and refuses all work.
  bool inherited() const;
  /// Throws the reason if the node is closed or inherited.
  void check_open() const;

  /// Returns the bound address. Peers that look for this one are given `advertise` in its place,
  /// unless that is empty.
  std::string listen(std::string_view address, std::string_view advertise = {});
  bool is_listening() const;
  /// Returns at once, and dials `address` whenever there is no link to it.
  void connect(std::string_view address);
  /// Throws `std::invalid_argument` unless `address` was given to `connect`.
  DialStatus dial_status(std::string_view address) const;

  /// With `lists_functions`, tells other nodes of functions that share one queue. Calls to those
  /// keep their order, and globs prefer the nodes that have them.
  void add_functions(std::span<const ListedFunction> functions);
  void remove_function(std::string_view function);

  /// Waits only for credit, and throws `kOverloaded` if none comes within `timeout`. `to` is a
  /// name, or a glob that stands for its least loaded match. A higher priority goes first.
  ///
  /// A glob's call goes to another match if it is refused, or lost before it can have run. With
  /// `retries`, any call is sent again after such a loss, and so many times after any other.
  Future submit(std::string_view to, std::string_view function, const Payload& payload,
                Duration timeout, Interrupt interrupt = nullptr, std::int32_t priority = 0,
                std::uint32_t retries = 0);
  /// Like `submit` and a wait, but saves a copy by lending the payload's blocks to the socket.
  Message call(std::string_view to, std::string_view function, const Payload& payload,
               Duration timeout, Interrupt interrupt = nullptr, std::int32_t priority = 0,
               std::uint32_t retries = 0);
  /// Like `submit`, for a streaming call. `timeout` bounds each wait for an item too.
  ItemReader stream(std::string_view to, std::string_view function, const Payload& payload,
                    Duration timeout, Interrupt interrupt = nullptr, std::int32_t priority = 0,
                    std::uint32_t retries = 0);
  /// Like `submit`, for the call that opens a session. Its other calls go through a `BoundLink`.
  Future open(std::string_view to, std::string_view function, const Payload& payload,
              Duration timeout, Interrupt interrupt = nullptr, std::int32_t priority = 0,
              std::uint32_t retries = 0);

  /// The sorted names of the other nodes that match a name or glob and take calls. Like a call, it
  /// has them looked for from now on. Just after that search has begun, or a new `connect`, it
  /// waits until matches stop appearing. It waits for `at_least` too, and throws `kTimeout` if
  /// there are fewer once `timeout` has passed. With a timeout of zero it never waits.
  std::vector<std::string> members(std::string_view pattern, std::size_t at_least, Duration timeout,
                                   Interrupt interrupt = nullptr);

  // For an owner that starts other nodes' processes, and learns how each ends.

  /// `group` is from now on the name or glob of just these `replicas`, which must be new names.
  /// They learn nothing of each other through this node, and a call to one that dies ends only with
  /// `report_exit`. With `resends`, calls that cannot have run are sent again, as a glob's are.
  void supervise(const std::string& group, std::span<const std::string> replicas, bool resends);
  /// Dials a replica's present process.
  void report_start(const std::string& replica, std::string_view address);
  /// Ends the calls that its process had, with `cause`. Returns how many of this node's calls to
  /// that name have ever succeeded.
  std::uint64_t report_exit(const std::string& replica, const std::string& cause);
  /// Ends all calls to a replica or a group, and refuses later ones with `reason`.
  void report_end(const std::string& name, const Error& reason);

  /// Memory for one of a payload's `gifts`. It is shared with `to` if their link is up, is in
  /// shared memory and has room, and is private otherwise.
  Block allocate(std::string_view to, std::size_t size);

  NodeStats stats() const;
  /// Returns nothing unless the link to that name is live.
  std::optional<LinkStats> link(std::string_view name) const;
  /// Sets the observer of the calls that start from now on. It may be null.
  void observe_calls(std::shared_ptr<CallObserver> observer);

  /// Refuses new requests from other peers, and waits until the calls in both directions have
  /// ended.
  void drain(TimePoint until, Interrupt interrupt = nullptr);
  /// Fails the calls in flight, and refuses later ones with `reason`. Idempotent.
  void close(const Error& reason);

  // For threads that serve requests. One that reads the links itself saves a wake-up per call.

  /// Reads the links until `signal` leaves the epoch `seen`, or `until` passes.
  void wait(Signal& signal, std::uint32_t seen, TimePoint until);
  /// Several of these may wake the same waiter, which must then pass on the work that it leaves.
  void notify_one(Signal& signal);
  void notify_all(Signal& signal);
  /// Takes in what has arrived, and sends what was held back to share a write.
  void poll();
  /// Says that this thread will not read the links for a while, so the I/O thread should.
  void step_away();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace oxcart::rpc
