#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "oxcart/rpc/request.h"

namespace oxcart {

/// A part of Oxcart that lives on a peer and ends with it, such as a broker. But for `stop`, its
/// methods run on the thread that reads the links, and must not block.
class BuiltinService {
 public:
  virtual ~BuiltinService() = default;
  virtual void on_request(std::string_view /*verb*/, std::unique_ptr<rpc::Request> /*request*/) {}
  /// Some requests to this peer are no longer wanted.
  virtual void on_abandoned() {}
  virtual void stop(const rpc::Error& reason) = 0;
};

/// Routes the functions "oxcart/VERB/RESIDENT" to a peer's residents, and the rest to its own.
/// Any thread may use it.
class ServiceRouter final : public rpc::Service {
 public:
  static std::string function(std::string_view verb, std::string_view resident);

  explicit ServiceRouter(std::shared_ptr<rpc::Service> functions)
      : functions_(std::move(functions)) {}

  /// Throws `std::invalid_argument` if the name is taken.
  void add(const std::string& name, const std::shared_ptr<BuiltinService>& resident);
  /// Does nothing if the name has passed to another.
  void remove(const std::string& name, const BuiltinService& resident);
  /// Stops all residents, and refuses further ones.
  void stop(const rpc::Error& reason);

  void on_request(std::string_view function, std::unique_ptr<rpc::Request> request) override;
  void on_abandoned(std::size_t count) override;
  void on_resumed() override { functions_->on_resumed(); }
  void on_departed(const void* caller_key) override { functions_->on_departed(caller_key); }

 private:
  const std::shared_ptr<rpc::Service> functions_;

  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<BuiltinService>, std::less<>> residents_;
  std::optional<rpc::Error> stopped_;
};

}  // namespace oxcart
