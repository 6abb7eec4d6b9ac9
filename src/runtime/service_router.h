#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "oxcart/base/mutex.h"
#include "oxcart/rpc/request.h"
#include "runtime/service_messages.h"

namespace oxcart {

/// A part of Oxcart that lives on a peer and ends with it, such as a broker. But for `stop`, its
/// methods run on the thread that reads the links, and must not block.
class BuiltinService {
 public:
  virtual ~BuiltinService() = default;
  /// It answers the request, or takes it to answer later. If it throws, the caller gets the error.
  virtual void on_request(std::string_view verb, std::unique_ptr<rpc::Request>& /*request*/) {
    wire::throw_unknown_verb(verb);
  }
  /// Some requests to this peer are no longer wanted.
  virtual void on_abandoned() {}
  /// Some of their flows are no longer paused.
  virtual void on_resumed() {}
  virtual void stop(const rpc::Error& reason) = 0;
};

/// Routes calls of "oxcart/VERB/SERVICE" to a peer's built-in services, and all others to the
/// functions that its program has defined. Any thread may use it.
class ServiceRouter final : public rpc::Service {
 public:
  static std::string function(std::string_view verb, std::string_view service);

  explicit ServiceRouter(std::shared_ptr<rpc::Service> functions)
      : functions_(std::move(functions)) {}

  /// Throws `std::invalid_argument` if the name is taken.
  void add(const std::string& name, const std::shared_ptr<BuiltinService>& service);
  /// Does nothing if the name has passed to another service.
  void remove(const std::string& name, const BuiltinService& service);
  /// Stops all services, and refuses further ones.
  void stop(const rpc::Error& reason);

  void on_request(std::string_view function, std::unique_ptr<rpc::Request> request) override;
  void on_abandoned(std::size_t count) override;
  void on_resumed() override;
  void on_life_ended(rpc::CallerLife caller) override { functions_->on_life_ended(caller); }

 private:
  const std::shared_ptr<rpc::Service> functions_;

  Mutex mutex_;
  std::map<std::string, std::shared_ptr<BuiltinService>, std::less<>> services_
      OXCART_GUARDED_BY(mutex_);
  std::optional<rpc::Error> stopped_ OXCART_GUARDED_BY(mutex_);
};

}  // namespace oxcart
