#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "runtime/background_error.h"
#include "runtime/peer_context.h"
#include "topics/messages.h"
#include "topics/meter.h"
#include "topics/pieces.h"

namespace oxcart {

/// The name of the service of the subscriber with that id.
std::string subscriber_service(std::uint64_t member);

/// Gets a subscriber's large values from where their publisher says: a process of this host, a
/// relay or the publisher itself. It belongs to the subscriber's executor.
class Download {
 public:
  /// Each `start` ends in one of these, unless it is stopped.
  struct Events {
    std::function<void(TopicValue)> on_value;
    /// This host has the value, but this process may not open it.
    std::function<void()> on_inaccessible;
    std::function<void(const BackgroundError&)> on_error;
  };

  struct Owner {
    const PeerContext& peer;
    const std::string& topic;
    std::uint64_t member;
    SerialExecutor& executor;
    PieceRelay& relay;
    TopicMeter& meter;
  };

  Download(Owner owner, Events events) : owner_(owner), events_(std::move(events)) {}

  /// Whether a download suits the value.
  bool takes(const wire::Notice& notice) const;
  /// Gets a value of the notice's publisher that is newer than `known`. A first value is no older
  /// than the notice's, unless the publisher itself has no room to send that.
  void start(const wire::Notice& notice, const TopicVersion& known);
  /// The owner calls it each second. Returns whether a download is under way.
  bool tick();
  /// Ends any download, and gives up the subscriber's place with the publisher.
  void stop();

 private:
  /// Runs a step of the download that is under way, if any, and reports what it throws.
  void attempt(const std::function<void()>& step);
  void ask_for_route(std::uint64_t failed_relay = 0);
  void ask_after(Duration pause);
  void on_route(const rpc::Future& call);
  void open_on_own_host(const wire::Source& source);
  void try_to_link(const wire::Source& relay);
  void read_from(const wire::Source& source);
  rpc::ItemReader ask_for_pieces(const wire::Source& source, const wire::Pieces& request,
                                 Duration timeout) const;
  /// What the source must better.
  TopicVersion known_to_source() const;
  /// Runs a step of reading. If that throws and the source is a relay, it asks for another.
  void try_source(const std::function<void()>& step);
  void await_piece();
  void take_piece();
  void finish(TopicValue value);
  void close_reader();
  void end_calls();
  bool has_token() const { return !owner_.peer.options.token.value().empty(); }
  std::string label(const TopicVersion& version) const;

  const Owner owner_;
  const Events events_;

  bool is_active_ = false;
  std::string publisher_;
  TopicVersion known_;  // For a first value, the one before the notice's.
  bool is_first_ = false;
  TimePoint began_;
  Duration last_took_ = Duration::max();
  int failed_opens_ = 0;  // In a row.
  std::optional<rpc::Future> membership_;
  std::optional<rpc::Future> route_;
  std::uint64_t round_ = 0;  // It rises when the routes that were asked for become out of date.
  std::optional<rpc::ItemReader> reader_;
  std::uint64_t relay_ = 0;  // The member that `reader_` reads from, or 0 for the publisher.
  std::string relay_peer_;
  // Since when it has had no link to any relay that it was sent to.
  std::optional<TimePoint> unlinked_since_;
  bool is_cut_off_ = false;
  std::optional<rpc::ItemReader> link_attempt_;
  TopicValue partial_;
  std::uint64_t offset_ = 0;
};

}  // namespace oxcart
