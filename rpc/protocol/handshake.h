#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "oxcart/rpc/options.h"

namespace oxcart::rpc {

inline constexpr std::uint16_t kProtocolVersion = 1;
inline constexpr std::uint32_t kFeatureSharedMemory = 1;

/// What a peer says of itself.
struct Hello {
  std::string name;
  std::uint64_t instance = 0;  ///< Random, so that it tells peers of one name apart.
  std::uint32_t features = 0;
  Limits limits;
  std::uint16_t oldest_version = kProtocolVersion;
  std::uint16_t newest_version = kProtocolVersion;
};

/// The other end turned the link down.
class Refused : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The opening of a connection, without I/O: a hello from each end, then a verdict from each.
///
/// The listener greets first, so that a dialler on the same host can move to its Unix socket
/// before either has committed. The end with the lower instance gives the first verdict, so that
/// two peers that dial each other at once keep the same one of their two connections.
class Handshake {
 public:
  enum class Role : std::uint8_t { kListener, kDialler };
  /// What the driver must do next.
  enum class Step : std::uint8_t { kGreet, kRead, kDecide, kDone };

  Handshake(Role role, Hello own);

  Step step() const { return step_; }

  /// At `kGreet`: the bytes to send.
  std::string greet();

  /// At `kRead`: how many bytes `feed` takes at most. What follows the handshake stays unread.
  std::size_t wanted() const;
  /// Throws `ProtocolError` or `Refused`.
  void feed(std::string_view bytes);

  /// At `kDecide`: the bytes to send. `with_segment` says that shared memory goes with them.
  std::string accept(bool with_segment);
  static std::string refuse(std::string_view reason);

  // These need the other end's hello.
  const Hello& theirs() const { return theirs_; }
  bool leads() const { return own_.instance <= theirs_.instance; }
  bool both_have(std::uint32_t feature) const {
    return (own_.features & theirs_.features & feature) != 0;
  }
  Limits agreed_limits() const;
  bool they_sent_segment() const { return they_sent_segment_; }

 private:
  void on_hello(std::string_view content);
  void on_accept(std::string_view content);
  Step step_after_hellos() const { return leads() ? Step::kDecide : Step::kRead; }

  Role role_;
  Step step_;
  Hello own_;
  Hello theirs_;  // Its name is empty until the hello arrives.
  bool they_sent_segment_ = false;
  std::string input_;
};

}  // namespace oxcart::rpc
