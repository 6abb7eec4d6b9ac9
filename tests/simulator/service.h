#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string_view>

#include "ledger.h"
#include "protocol/link_protocol.h"

namespace oxcart::rpc::simulator {

class Link;

inline constexpr std::array<std::string_view, 3> kFunctions{"quick", "slow", "batched"};

struct Request {
  std::shared_ptr<Link> link;
  Record* record = nullptr;
  LinkProtocol::Arrival arrival{};
  std::atomic<bool> abandoned{false};
  bool is_answered = false;
};

/// Queues and runs a process's requests as src/functions does, with one worker for each function.
class Service {
 public:
  static std::unique_ptr<Service> make(World& world, Ledger& ledger);
  virtual ~Service() = default;

  virtual void on_request(std::shared_ptr<Request> request) = 0;
  virtual void on_effects(const Effects& effects) = 0;
  /// Returns when it is next needed.
  virtual TimePoint step() = 0;
};

}  // namespace oxcart::rpc::simulator
