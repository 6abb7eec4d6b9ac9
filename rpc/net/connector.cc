#include "net/connector.h"

#include <algorithm>
#include <filesystem>
#include <stdexcept>
#include <utility>

#include "protocol/names.h"

namespace oxcart::rpc {
namespace {

// A sweep visits every link and call, so it rests in between: this long at least, and for a
// multiple of the time that it took.
constexpr Duration kShortestRest = std::chrono::milliseconds(1);
constexpr Duration kLongestRest = std::chrono::milliseconds(20);
constexpr int kRestPerWork = 4;

// Other processes have other working directories.
Address as_others_dial(Address bound) {
  const std::string path = bound.is_unix() ? std::filesystem::absolute(bound.path) : "";
  if (path.size() <= Address::kMaxPathBytes && printable(path) == path) bound.path = path;
  return bound;
}

}  // namespace

Connector::Connector(Loop& loop, NodeState& node_state, Directory& directory,
                     std::uint64_t instance)
    : loop_(loop),
      node_state_(node_state),
      directory_(directory),
      admission_(node_state, directory, instance),
      input_(loop, node_state.poller.io_thread_fd(), UV_READABLE,
             [&node_state] { node_state.poller.on_io_thread_ready(); }),
      tick_(loop, node_state.poller.tick_fd(), UV_READABLE,
            [&node_state] { node_state.poller.on_tick(); }),
      sweep_(loop, node_state.sweep.fd(), UV_READABLE, [this] { sweep(); }),
      acceptor_(std::in_place, loop, admission_),
      discovery_driver_(std::in_place, loop, admission_, directory) {}

Address Connector::listen(const Address& address, const Endpoint& endpoint,
                          std::string_view advertise) {
  if (!advertise.empty()) Address::parse_advertised(advertise, address);  // Before anything binds.
  Address bound = acceptor_.value().listen(address, endpoint);
  discovery_driver_.value().announce(
      advertise.empty() ? as_others_dial(bound) : Address::parse_advertised(advertise, bound));
  node_state_.sweep_soon();
  return bound;
}

void Connector::connect(const Address& address) {
  diallers_.try_emplace(address.to_string(), loop_, admission_, address);
}

void Connector::connect_supervised(const std::string& name, const std::optional<Address>& address) {
  supervised_.erase(name);
  if (address) supervised_.try_emplace(name, loop_, admission_, *address, Expectation{name});
}

DialStatus Connector::dial_status(const Address& address) const {
  const auto found = diallers_.find(address.to_string());
  if (found == diallers_.end())
    throw std::invalid_argument(address.to_string() + " is not dialled");
  return found->second.progress();
}

void Connector::stop_connecting() {
  diallers_.clear();
  supervised_.clear();
  discovery_driver_.reset();
  acceptor_.reset();
}

void Connector::sweep() {
  node_state_.sweep.clear();
  const TimePoint start = Clock::now();
  for (auto& [address, dialler] : diallers_) dialler.check_link();
  for (auto& [name, dialler] : supervised_) dialler.check_link();
  if (discovery_driver_) discovery_driver_->check_links();
  Directory::Reports reports = directory_.sweep(
      {start, [this](const std::string& name) { return why_unlinked(name); }, auth_failure()});
  if (discovery_driver_) discovery_driver_->follow(reports);

  const TimePoint end = Clock::now();
  const TimePoint rested =
      end + std::clamp(kRestPerWork * (end - start), kShortestRest, kLongestRest);
  node_state_.sweep_not_before = rested;
  TimePoint next = kNever;
  for (const auto& [link, report] : reports) next = std::min(next, report.next_sweep);
  node_state_.sweep.ring_by(std::max(next, rested));
}

std::string Connector::dial_errors() const {
  std::string text;
  for (const auto& [address, dialler] : diallers_) {
    text += (text.empty() ? "dialled " : "; ") + dialler.status();
  }
  return text;
}

std::string Connector::why_unlinked(const std::string& name) const {
  if (const auto found = supervised_.find(name); found != supervised_.end()) {
    return "dialled " + found->second.status();
  }
  if (std::string exit = node_state_.supervision.last_exit(name); !exit.empty()) return exit;
  for (const auto& [replica, dialler] : supervised_) {
    if (!matches(name, replica) || dialler.progress().step == DialStatus::Step::kLinked) continue;
    return "'" + replica + "' is running, and was dialled at " + dialler.status();
  }
  const std::string dialled = diallers_.empty()
                                  ? "no peer of that name is connected, and no address was dialled"
                                  : dial_errors();
  const std::string sought = discovery_driver_ ? discovery_driver_->describe_search(name) : "";
  return sought.empty() ? dialled : sought + (diallers_.empty() ? "" : "; " + dialled);
}

std::optional<std::string> Connector::auth_failure() const {
  const auto has_failed = [](const auto& entry) { return entry.second.has_failed_auth(); };
  if (diallers_.empty() || !std::ranges::all_of(diallers_, has_failed)) return std::nullopt;
  return "authentication failed: " + dial_errors();
}

}  // namespace oxcart::rpc
