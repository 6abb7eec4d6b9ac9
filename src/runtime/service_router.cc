#include "runtime/service_router.h"

#include <fmt/format.h>

#include <algorithm>
#include <exception>
#include <stdexcept>

#include "oxcart/rpc/names.h"
#include "runtime/background_error.h"

namespace oxcart {

std::string ServiceRouter::function(std::string_view verb, std::string_view service) {
  return fmt::format("{}{}/{}", rpc::kReservedPrefix, verb, service);
}

void ServiceRouter::add(const std::string& name, const std::shared_ptr<BuiltinService>& service) {
  const Lock lock(mutex_);
  if (stopped_) throw rpc::Error(*stopped_);
  if (!services_.try_emplace(name, service).second) {
    throw std::invalid_argument(fmt::format("this peer already has a {}", name));
  }
}

void ServiceRouter::remove(const std::string& name, const BuiltinService& service) {
  const Lock lock(mutex_);
  const auto found = services_.find(name);
  if (found != services_.end() && found->second.get() == &service) services_.erase(found);
}

void ServiceRouter::stop(const rpc::Error& reason) {
  Lock lock(mutex_);
  if (!stopped_) stopped_ = reason;
  const auto services = std::exchange(services_, {});
  lock.unlock();
  for (const auto& [name, service] : services) service->stop(reason);
}

void ServiceRouter::on_request(std::string_view function, std::unique_ptr<rpc::Request> request) {
  if (!rpc::is_reserved(function)) return functions_->on_request(function, std::move(request));
  function.remove_prefix(rpc::kReservedPrefix.size());
  const std::string_view verb = function.substr(0, function.find('/'));
  const std::string_view name = function.substr(std::min(function.size(), verb.size() + 1));

  const Lock lock(mutex_);
  if (const auto found = services_.find(name); found != services_.end()) {
    try {
      found->second->on_request(verb, request);
    } catch (const std::exception&) {
      if (request) request->fail(BackgroundError::current().error);
    }
  } else if (stopped_) {
    request->fail({rpc::ErrorKind::kPeerLost, stopped_->what()});
  } else {
    request->fail({rpc::ErrorKind::kNoSuchFunction, fmt::format("the peer has no {}", name)});
  }
}

void ServiceRouter::on_abandoned(std::size_t count) {
  functions_->on_abandoned(count);
  const Lock lock(mutex_);
  for (const auto& [name, service] : services_) service->on_abandoned();
}

void ServiceRouter::on_resumed() {
  functions_->on_resumed();
  const Lock lock(mutex_);
  for (const auto& [name, service] : services_) service->on_resumed();
}

}  // namespace oxcart
