#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "topics/snapshot.h"

// A subscriber's requests to a publisher.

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

/// Says which value a topic has, and where a process of the same host can open it.
struct Notice {
  static void fields(auto& self, auto& io) {
    io.record(self.version);
    io.fixed(self.locator.process).fixed(self.locator.fd).fixed(self.locator.nonce);
    io.string(self.publisher);
  }

  TopicVersion version;
  Snapshot::Locator locator;
  std::string publisher;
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

using TopicRequest = std::variant<Poll, Fetch>;

}  // namespace wire
}  // namespace oxcart
