#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "oxcart/rpc/clock.h"
#include "topics/snapshot.h"

// A subscriber's requests to a publisher, and to a relay.

namespace oxcart {

/// Tells one value of a topic from all others.
struct TopicVersion {
  static void fields(auto& self, auto& io) {
    io.fixed(self.publisher_id).fixed(self.serial).fixed(self.number);
  }

  std::uint64_t publisher_id = 0;  ///< It is random, so a publisher that restarts has a new one.
  std::uint64_t serial = 0;        ///< It rises with each value.
  std::int64_t number = 0;         ///< What users see as the version. It may repeat.
};

namespace wire {

inline constexpr std::string_view kTopicService = "topics";
/// The feature of a publisher that takes `Join`, `Route`, `Have` and `Pieces`.
inline constexpr std::uint64_t kTopicPieces = 1;

/// Says which value a topic has, and where a process of the same host can open it.
struct Notice {
  /// Only a large value has one.
  struct Offer {
    static void fields(auto& self, auto& io) { io.count(self.features).count(self.size); }

    std::uint64_t features = 0;
    std::uint64_t size = 0;
  };

  static void fields(auto& self, auto& io) {
    io.record(self.version).record(self.locator).string(self.publisher).optional(self.offer);
  }

  TopicVersion version;
  Snapshot::Locator locator;
  std::string publisher;
  std::optional<Offer> offer{};
};

/// It is answered with a `Notice`, once the topic has a value other than the known one.
struct Poll {
  static constexpr std::string_view kVerb = "poll";
  static void fields(auto& self, auto& io) { io.string(self.topic).record(self.known); }

  std::string topic;
  TopicVersion known;
};

/// It is answered with a `Notice`, and the bytes of that value's snapshot as one block.
struct Fetch {
  struct Speed {
    static void fields(auto& self, auto& io) { io.fixed(self.last_fetch_nanoseconds); }

    std::int64_t last_fetch_nanoseconds = 0;
  };

  static constexpr std::string_view kVerb = "fetch";
  static void fields(auto& self, auto& io) {
    io.string(self.topic).record(self.known).optional(self.speed);
  }

  std::string topic;
  TopicVersion known;
  std::optional<Speed> speed;
};

/// It is never answered. The subscriber is a member of the topic for as long as the call lasts.
struct Join {
  static constexpr std::string_view kVerb = "join";
  static void fields(auto& self, auto& io) {
    io.string(self.topic).fixed(self.member).fixed(self.host);
  }

  std::string topic;
  std::uint64_t member = 0;
  std::uint64_t host = 0;  ///< The same for members that can open each other's snapshots.
};

/// Where a member is to get its next value.
struct Source {
  enum Kind : std::uint8_t { kPublisher, kRelay, kOwnHost };

  static void fields(auto& self, auto& io) {
    io.fixed(self.kind);
    if (self.kind == kRelay) io.string(self.peer).fixed(self.member);
    if (self.kind == kOwnHost) io.record(self.version).record(self.locator);
  }

  Kind kind = kPublisher;
  std::string peer{};
  std::uint64_t member = 0;
  TopicVersion version{};
  Snapshot::Locator locator{};
};

/// It is answered with a `Source`, unless another member of the caller's host is fetching.
struct Route {
  static constexpr std::string_view kVerb = "route";
  static void fields(auto& self, auto& io) {
    io.string(self.topic).fixed(self.member).record(self.known);
    io.duration(self.waited).fixed(self.failed_relay).count(self.offset);
    io.flag(self.is_cut_off).flag(self.is_relay_lost);
  }

  std::string topic;
  std::uint64_t member = 0;
  TopicVersion known;
  Duration waited{};
  std::uint64_t failed_relay = 0;  ///< Its member, or 0.
  std::uint64_t offset = 0;        ///< How much of the value has come.
  /// No link to a relay has formed. The caller reads from the publisher, and only tries to link to
  /// a relay that it is given.
  bool is_cut_off = false;
  bool is_relay_lost = false;  ///< The caller has no link to the relay that failed.
};

/// Says where the other members of the caller's host can open a value.
struct Have {
  static constexpr std::string_view kVerb = "have";
  static void fields(auto& self, auto& io) {
    io.string(self.topic).fixed(self.member).record(self.version);
    io.record(self.locator).duration(self.took);
  }

  std::string topic;
  std::uint64_t member = 0;
  TopicVersion version;
  Snapshot::Locator locator{};
  Duration took{};
};

/// A streaming call to a publisher or a relay, for a later value than the known one. Each item is a
/// `Piece`, with its bytes as one block.
struct Pieces {
  static constexpr std::string_view kVerb = "pieces";
  static void fields(auto& self, auto& io) {
    io.string(self.topic).record(self.known).fixed(self.partial_serial).count(self.offset);
    io.duration(self.last_took);
  }

  std::string topic;
  TopicVersion known;
  std::uint64_t partial_serial = 0;  ///< The caller has the first `offset` bytes of this value.
  std::uint64_t offset = 0;
  Duration last_took{};
};

struct Piece {
  static void fields(auto& self, auto& io) {
    io.record(self.version).count(self.size).count(self.offset);
  }

  TopicVersion version;
  std::uint64_t size = 0;  ///< Of the whole snapshot.
  std::uint64_t offset = 0;
};

using TopicRequest = std::variant<Poll, Fetch, Join, Route, Have, Pieces>;

}  // namespace wire
}  // namespace oxcart
