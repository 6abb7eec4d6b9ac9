#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/error.h"
#include "runtime/service_messages.h"

// The requests that the members of a group make of each other.

namespace oxcart {

/// What is true of a member, as bits of the wire format. An epoch has those that all its members
/// have. A member of the first release has none.
using GroupFeatures = std::uint64_t;

/// The member can be dismissed, reports shares, attaches trees to sums, and widens its sums.
inline constexpr GroupFeatures kExtendedGroup = 1;
inline constexpr GroupFeatures kInsecureGroup = 2;
/// The member is on the coordinator's host. The coordinator sets this one.
inline constexpr GroupFeatures kGroupOnOneHost = 4;

/// What a member of an accumulator tells the coordinator at each step.
struct ShareReport {
  static void fields(auto& self, auto& io) {
    io.count(self.round).count(self.batch_size).count(self.held).count(self.share);
    io.flag(self.is_steady).flag(self.is_retry);
  }

  std::uint64_t round = 0;
  std::int64_t batch_size = 0;
  std::int64_t held = 0;   ///< All its samples for that round.
  std::int64_t share = 0;  ///< The samples that its last step brought.
  bool is_steady = false;  ///< The step before brought as many.
  bool is_retry = false;   ///< The round before was not applied, so all still hold their samples.
};

namespace wire {

/// Says which epoch a request belongs to, and which of its members sends it.
struct Header {
  static void fields(auto& self, auto& io) {
    io.count(self.epoch).fixed(self.view_id).count(self.rank);
  }

  std::uint64_t epoch = 0;
  std::uint64_t view_id = 0;
  std::uint64_t rank = 0;
};

/// A reply that is one number.
struct Count {
  static void fields(auto& self, auto& io) { io.count(self.value); }

  std::uint64_t value = 0;
};

/// A member's first call to the coordinator. Either of them ends the epoch by ending the call.
struct Watch {
  struct Details {
    static void fields(auto& self, auto& io) { io.count(self.features).string(self.host); }

    GroupFeatures features = 0;
    std::string host;  ///< The member's IP address.
  };

  static constexpr std::string_view kVerb = "watch";
  static void fields(auto& self, auto& io) { io.record(self.header).optional(self.details); }

  Header header;
  std::optional<Details> details;
};

/// The coordinator answers at once, which shows the member that it has a link to it.
struct Greet {
  static constexpr std::string_view kVerb = "greet";
  static void fields(auto& self, auto& io) { io.record(self.header); }

  Header header;
};

/// Asks the coordinator for a reduction. It is answered with a `Verdict`.
struct Propose {
  static constexpr std::string_view kVerb = "propose";
  static constexpr std::uint8_t kFunctionOp = 255;
  static void fields(auto& self, auto& io) {
    io.record(self.header).string(self.key).fixed(self.op).string(self.backend);
    io.duration(self.max_wait).tree(self.outline);
  }

  Header header;
  std::string key;
  std::uint8_t op = 0;  ///< A `ReduceOp`, or `kFunctionOp`.
  std::string backend;
  Duration max_wait{};  ///< How long the other members have to propose.
  Packet outline;
};

/// Either a ticket and the merged outline, or a refusal.
struct Verdict {
  static void fields(auto& self, auto& io) {
    // A refusal starts with its error's kind, which is neither of these two bytes.
    constexpr char kFeaturesFollow = '\x80';
    constexpr char kAccepted = '\0';
    if (io.marker(kFeaturesFollow, self.features != 0)) io.count(self.features);
    if (io.marker(kAccepted, !self.refusal)) {
      io.count(self.ticket).tree(self.outline);
    } else {
      io.error(self.refusal, ErrorDetail::kMessage);
    }
  }

  GroupFeatures features = 0;  ///< The epoch's, if it is extended.
  std::uint64_t ticket = 0;    ///< Tickets put all of an epoch's reductions in one order.
  Packet outline{};
  std::optional<rpc::Error> refusal{};
};

/// Tells the coordinator that the member holds a result. It is answered once all members do.
struct Hold {
  static constexpr std::string_view kVerb = "hold";
  static void fields(auto& self, auto& io) { io.record(self.header).count(self.ticket); }

  Header header;
  std::uint64_t ticket = 0;
};

/// Raises members' counts of samples for a round. It is answered with a `Count` of their total.
struct CountSamples {
  struct Entry {
    static void fields(auto& self, auto& io) { io.count(self.rank).count(self.samples); }

    std::uint64_t rank = 0;
    std::int64_t samples = 0;
  };

  static constexpr std::string_view kVerb = "count";
  static void fields(auto& self, auto& io) {
    io.record(self.header).string(self.key).count(self.round).until_end(self.entries);
  }

  Header header;
  std::string key;
  std::uint64_t round = 0;
  std::vector<Entry> entries;
};

/// An extended epoch has this instead. Its `Count` is 1 if the member is to join the round.
struct ReportShare {
  static constexpr std::string_view kVerb = "share";
  static void fields(auto& self, auto& io) {
    io.record(self.header).string(self.key).record(self.report);
  }

  Header header;
  std::string key;
  ShareReport report;
};

/// The coordinator tells a member to give up its place.
struct Dismiss {
  static constexpr std::string_view kVerb = "dismiss";
  static void fields(auto& self, auto& io) { io.record(self.header); }

  Header header;
};

/// Carries a tree or an error from one member to another.
struct Post {
  static constexpr std::string_view kVerb = "post";
  static void fields(auto& self, auto& io) {
    bool is_error = self.error.has_value();
    io.record(self.header).string(self.label).flag(is_error);
    if (is_error) {
      io.error(self.error, ErrorDetail::kAll);
    } else {
      io.rest(self.tree_body);
    }
  }

  Header header;
  std::string label;
  std::optional<rpc::Error> error{};
  std::string_view tree_body{};  ///< The tree's schema and blocks are the message's.
};

/// Asks a member for the `Count` of results that it held in an epoch, which this ends.
struct Recall {
  static constexpr std::string_view kVerb = "recall";
  static void fields(auto& self, auto& io) {
    io.count(self.header.epoch).fixed(self.header.view_id);
  }

  Header header;  ///< The rank is not sent.
};

using GroupRequest =
    std::variant<Post, Propose, Hold, ReportShare, CountSamples, Watch, Greet, Dismiss, Recall>;

}  // namespace wire
}  // namespace oxcart
