#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "protocol/address.h"
#include "world.h"

namespace oxcart::rpc::simulator {

class Network;
struct Host;
struct Wire;

/// One end of a connection, which closes with it.
class FakeSocket {
 public:
  FakeSocket(std::shared_ptr<Wire> wire, int side) : wire_(std::move(wire)), side_(side) {}
  FakeSocket(FakeSocket&&) = default;
  ~FakeSocket();

  /// Takes some of `bytes`. After taking none, it wakes the host when there is room.
  std::size_t write(std::string_view bytes);
  /// For handshake records, which a real socket always has room for.
  void write_all(std::string_view bytes);
  /// Reads some bytes. Nothing means that the connection has ended.
  std::optional<std::size_t> read(std::span<char> into);
  const Host& other_end() const;

 private:
  std::shared_ptr<Wire> wire_;
  int side_;
};

/// A machine. It outlasts the processes that run on it, one at a time.
struct Host {
  void wake_by(TimePoint time) { wake_at = std::min(wake_at, time); }

  std::string name;
  Address address;
  bool is_listening = false;
  std::deque<FakeSocket> unaccepted{};
  TimePoint wake_at = kNever;
  TimePoint frozen_until{};
};

/// Which ends are told that their connection has broken.
enum class Cut : std::uint8_t { kBoth, kDialler, kListener, kSilent };

class Network {
 public:
  struct Conditions {
    Duration longest_delay;
    std::size_t buffer_bytes;
  };

  Network(World& world, Conditions conditions) : world_(world), conditions_(conditions) {}

  Host& add_host(std::string name);
  /// When what is sent now gets there.
  TimePoint arrival(const Host& from, const Host& to);
  Host& host_at(const Address& address);
  /// Nothing if the host refuses.
  std::optional<FakeSocket> connect(Host& from, Host& to);

  /// Breaks some connection once it has carried a few more bytes.
  void cut_one(Cut cut, bool spare_handshakes = false);
  /// Breaks the next connection within its handshake, or soon after.
  void cut_next(Cut cut) { next_cut_ = cut; }
  void cut_all_of(const Host& host, Cut cut);
  /// Holds back one direction, as TCP does over a route that comes back.
  void block(const Host& from, const Host& to, TimePoint until);
  /// Calls off the cuts that have yet to happen.
  void defuse();

 private:
  friend class FakeSocket;

  void sever(Wire& wire, Cut cut);

  World& world_;
  const Conditions conditions_;
  std::map<std::pair<const Host*, const Host*>, TimePoint> blocked_until_;
  std::vector<std::weak_ptr<Wire>> wires_;
  std::optional<Cut> next_cut_;
  std::deque<Host> hosts_;
};

}  // namespace oxcart::rpc::simulator
