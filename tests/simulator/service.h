#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string_view>

#include "ledger.h"
#include "protocol/link_protocol.h"

namespace oxcart::rpc::simulator {

class FakeLink;

inline constexpr std::array<std::string_view, 3> kFunctions{"quick", "slow", "batched"};

struct FakeRequest {
  std::shared_ptr<FakeLink> link;
  Record* record = nullptr;
  LinkProtocol::Arrival arrival{};
  std::atomic<bool> abandoned{false};
  bool is_answered = false;
};

/// Queues and runs a process's requests as src/serving does, with one worker for each function.
class FakeService {
 public:
  static std::unique_ptr<FakeService> make(World& world, Ledger& ledger);
  virtual ~FakeService() = default;

  virtual void on_request(std::shared_ptr<FakeRequest> request) = 0;
  virtual void on_effects(const Effects& effects) = 0;
  /// Returns when it is next needed.
  virtual TimePoint step() = 0;
};

}  // namespace oxcart::rpc::simulator
