#include "network.h"

#include <utility>

namespace oxcart::rpc::simulator {

constexpr std::size_t kBytesOfAHandshake = 200;

/// A connection. Index 0 is the dialler, and a pipe has the index of its reader.
struct Wire {
  struct Packet {
    TimePoint arrival;
    std::string bytes;
    std::size_t read = 0;
  };
  struct Pipe {
    std::deque<Packet> packets;
    std::size_t held = 0;
    TimePoint ends_at = kNever;
    bool has_blocked_writer = false;
  };
  struct Fuse {
    std::size_t bytes_left;
    Cut cut;
  };

  Network& network;
  std::array<Host*, 2> hosts;
  std::array<Pipe, 2> pipes{};
  std::optional<Fuse> fuse{};
  std::size_t bytes_carried = 0;
  bool is_broken = false;
};

FakeSocket::~FakeSocket() {
  if (!wire_ || wire_->is_broken) return;
  Host& reader = *wire_->hosts[1 - side_];
  const TimePoint end = wire_->network.arrival(*wire_->hosts[side_], reader);
  wire_->pipes[1 - side_].ends_at = end;
  reader.wake_by(end);
}

const Host& FakeSocket::other_end() const { return *wire_->hosts[1 - side_]; }

std::size_t FakeSocket::write(std::string_view bytes) {
  Wire::Pipe& pipe = wire_->pipes[1 - side_];
  const std::size_t capacity = wire_->network.conditions_.buffer_bytes;
  pipe.has_blocked_writer = pipe.held >= capacity;
  if (pipe.has_blocked_writer || bytes.empty()) return 0;
  std::size_t count = std::min(bytes.size(), capacity - pipe.held);
  if (Random& random = wire_->network.world_.random; random.one_in(16)) {
    count = 1 + random.below(count);
  }
  write_all(bytes.substr(0, count));
  return count;
}

void FakeSocket::write_all(std::string_view bytes) {
  Wire& wire = *wire_;
  Wire::Pipe& pipe = wire.pipes[1 - side_];
  pipe.held += bytes.size();
  if (wire.is_broken) return;
  if (wire.fuse) {
    bytes = bytes.substr(0, wire.fuse->bytes_left);
    wire.fuse->bytes_left -= bytes.size();
  }
  wire.bytes_carried += bytes.size();
  if (!bytes.empty()) {
    Host& reader = *wire.hosts[1 - side_];
    pipe.packets.push_back({wire.network.arrival(*wire.hosts[side_], reader), std::string(bytes)});
    reader.wake_by(pipe.packets.front().arrival);
  }
  if (wire.fuse && wire.fuse->bytes_left == 0) wire.network.sever(wire, wire.fuse->cut);
}

std::optional<std::size_t> FakeSocket::read(std::span<char> into) {
  Wire::Pipe& pipe = wire_->pipes[side_];
  World& world = wire_->network.world_;
  const TimePoint next = pipe.packets.empty() ? pipe.ends_at : pipe.packets.front().arrival;
  if (next > world.now) {
    wire_->hosts[side_]->wake_by(next);
    return 0;
  }
  if (pipe.packets.empty()) return std::nullopt;
  Wire::Packet& packet = pipe.packets.front();
  const std::size_t count = packet.bytes.copy(into.data(), into.size(), packet.read);
  packet.read += count;
  if (packet.read == packet.bytes.size()) pipe.packets.pop_front();
  pipe.held -= count;
  if (std::exchange(pipe.has_blocked_writer, false)) wire_->hosts[1 - side_]->wake_by(world.now);
  return count;
}

Host& Network::add_host(std::string name) {
  const Address address = Address::parse(fmt::format("10.0.0.{}:7000", hosts_.size() + 1));
  return hosts_.emplace_back(Host{std::move(name), address});
}

Host& Network::host_at(const Address& address) {
  const auto found = std::ranges::find(hosts_, address, &Host::address);
  if (found == hosts_.end()) throw Violation("no host has the address " + address.to_string());
  return *found;
}

TimePoint Network::arrival(const Host& from, const Host& to) {
  const auto blocked = blocked_until_.find({&from, &to});
  const TimePoint start =
      blocked == blocked_until_.end() ? world_.now : std::max(world_.now, blocked->second);
  return start + world_.random.up_to(conditions_.longest_delay);
}

std::optional<FakeSocket> Network::connect(Host& from, Host& to) {
  if (!to.is_listening) return std::nullopt;
  const auto wire = std::make_shared<Wire>(Wire{*this, {&from, &to}});
  if (const std::optional<Cut> cut = std::exchange(next_cut_, {})) {
    wire->fuse = {world_.random.below(2 * kBytesOfAHandshake), *cut};
  }
  wires_.push_back(wire);
  to.unaccepted.emplace_back(wire, 1);
  to.wake_by(world_.now);
  return FakeSocket(wire, 0);
}

void Network::sever(Wire& wire, Cut cut) {
  world_.trace("the connection from {} to {} breaks, as Cut {}", wire.hosts[0]->name,
               wire.hosts[1]->name, static_cast<int>(cut));
  wire.is_broken = true;
  for (const int side : {0, 1}) {
    if (cut != Cut::kBoth && cut != (side == 0 ? Cut::kDialler : Cut::kListener)) continue;
    TimePoint& end = wire.pipes[side].ends_at;
    end = std::min(end, arrival(*wire.hosts[1 - side], *wire.hosts[side]));
    wire.hosts[side]->wake_by(end);
  }
}

void Network::cut_one(Cut cut, bool spare_handshakes) {
  std::erase_if(wires_, [](const auto& wire) { return wire.expired() || wire.lock()->is_broken; });
  if (wires_.empty()) return;
  Random& random = world_.random;
  const std::shared_ptr<Wire> wire = wires_[random.below(wires_.size())].lock();
  if (spare_handshakes && wire->bytes_carried < kBytesOfAHandshake) return;
  wire->fuse = {random.below(random.pick<std::size_t>({100, 1000, conditions_.buffer_bytes})), cut};
}

void Network::cut_all_of(const Host& host, Cut cut) {
  for (const auto& entry : wires_) {
    const std::shared_ptr<Wire> wire = entry.lock();
    if (wire && (wire->hosts[0] == &host || wire->hosts[1] == &host)) sever(*wire, cut);
  }
}

void Network::block(const Host& from, const Host& to, TimePoint until) {
  TimePoint& end = blocked_until_[{&from, &to}];
  end = std::max(end, until);
}

void Network::defuse() {
  next_cut_.reset();
  for (const auto& entry : wires_) {
    if (const std::shared_ptr<Wire> wire = entry.lock()) wire->fuse.reset();
  }
}

}  // namespace oxcart::rpc::simulator
