#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "oxcart/rpc/options.h"

namespace oxcart::rpc {

inline constexpr std::uint16_t kProtocolVersion = 1;
inline constexpr std::uint32_t kFeatureSharedMemory = 1;
/// Grants of a server's total budget, and lists of functions.
inline constexpr std::uint32_t kFeatureGrants = 2;
/// Requests have a `CallMode`, and items can flow.
inline constexpr std::uint32_t kFeatureStreams = 4;

/// What a peer says of itself.
struct Hello {
  std::string name;
  std::uint64_t instance = 0;  ///< Random, so that it tells peers of one name apart.
  std::uint32_t features = 0;
  Limits limits{};
  std::uint16_t oldest_version = kProtocolVersion;
  std::uint16_t newest_version = kProtocolVersion;
};

/// How far one end has read the stream that it could resume. Both are 0 if it has none.
struct ResumePoint {
  std::uint64_t stream = 0;
  std::uint64_t position = 0;
};

/// What an end knows when it decides whether to accept a handshake.
struct Offer {
  std::uint64_t instance = 0;
  std::uint64_t attempt = 0;             ///< The leader numbers its handshakes, from 1.
  std::optional<ResumePoint> leaders{};  ///< The leader's, if this end follows.
};

/// What a handshake has settled.
struct Agreement {
  std::uint64_t instance = 0;
  std::uint64_t attempt = 0;
  Limits limits{};
  std::optional<ResumePoint> resumes{};  ///< The other end's, if both have the same stream.
  std::uint32_t features = 0;            ///< Those that both have.
};

/// One end turned the link down.
class Refused : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Another connection between the same two peers has won. It is no fault, and needs no record.
class Overtaken : public Refused {
 public:
  using Refused::Refused;
};

/// The two ends do not share a token or, with none, a user.
class AuthFailed : public Refused {
 public:
  using Refused::Refused;
};

/// The opening of a connection, without I/O: TLS if there is a token, a hello from each end, then
/// a verdict from each.
///
/// The listener speaks first, so that a dialler on the same host can move to its Unix socket
/// before either has committed. The end with the lower instance leads: it gives the first verdict,
/// so that two peers that dial each other at once keep the same one of their two connections.
class Handshake {
 public:
  enum class Role : std::uint8_t { kListener, kDialler };
  /// What the driver must do next.
  enum class Step : std::uint8_t { kChallenge, kSecure, kGreet, kRead, kDecide, kDone };

  Handshake(Role role, Hello own, bool has_token);

  Role role() const { return role_; }
  Step step() const { return step_; }

  /// At `kChallenge`: the bytes to send.
  std::string challenge();
  /// At `kSecure`: says that TLS is up. All that follows goes through it.
  void on_secured();
  /// At `kGreet`: the bytes to send.
  std::string greet();

  /// At `kRead`: how many bytes `feed` takes at most. What follows the handshake stays unread.
  std::size_t wanted() const;
  /// Throws `ProtocolError` or `Refused`.
  void feed(std::string_view bytes);

  /// At `kDecide`. `attempt` is used if this end leads.
  Offer offer(std::uint64_t attempt);
  /// The bytes to send then. `with_segment` says that shared memory goes with them.
  std::string accept(ResumePoint own, bool with_segment);
  static std::string refuse(std::string_view reason);

  /// Its name is empty until the other end's hello has come, which the rest need.
  const Hello& theirs() const { return theirs_; }
  bool leads() const { return own_.instance <= theirs_.instance; }
  bool both_have(std::uint32_t feature) const {
    return (own_.features & theirs_.features & feature) != 0;
  }
  bool they_sent_segment() const { return they_sent_segment_; }
  Agreement agreement() const;

 private:
  void on_hello(std::string_view content);
  void on_accept(std::string_view content);
  Step step_after_hellos() const { return leads() ? Step::kDecide : Step::kRead; }

  Role role_;
  Step step_;
  bool awaits_tls_;
  Hello own_;
  Hello theirs_;
  std::uint64_t attempt_ = 0;
  ResumePoint own_resume_point_;
  ResumePoint their_resume_point_;
  bool they_sent_segment_ = false;
  std::string input_;
};

}  // namespace oxcart::rpc
