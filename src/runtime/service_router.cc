#include "runtime/service_router.h"

#include <fmt/format.h>

#include <stdexcept>

#include "oxcart/rpc/names.h"

namespace oxcart {

std::string ServiceRouter::function(std::string_view verb, std::string_view resident) {
  return fmt::format("{}{}/{}", rpc::kReservedPrefix, verb, resident);
}

void ServiceRouter::add(const std::string& name, const std::shared_ptr<BuiltinService>& resident) {
  const std::scoped_lock lock(mutex_);
  if (stopped_) throw rpc::Error(*stopped_);
  if (!residents_.try_emplace(name, resident).second) {
    throw std::invalid_argument(fmt::format("this peer already has a {}", name));
  }
}

void ServiceRouter::remove(const std::string& name, const BuiltinService& resident) {
  const std::scoped_lock lock(mutex_);
  const auto found = residents_.find(name);
  if (found != residents_.end() && found->second.get() == &resident) residents_.erase(found);
}

void ServiceRouter::stop(const rpc::Error& reason) {
  std::unique_lock lock(mutex_);
  if (!stopped_) stopped_ = reason;
  const auto residents = std::exchange(residents_, {});
  lock.unlock();
  for (const auto& [name, resident] : residents) resident->stop(reason);
}

void ServiceRouter::on_request(std::string_view function, std::unique_ptr<rpc::Request> request) {
  if (!rpc::is_reserved(function)) return functions_->on_request(function, std::move(request));
  function.remove_prefix(rpc::kReservedPrefix.size());
  const std::string_view verb = function.substr(0, function.find('/'));
  const std::string_view name = function.substr(std::min(function.size(), verb.size() + 1));

  const std::scoped_lock lock(mutex_);
  if (const auto found = residents_.find(name); found != residents_.end()) {
    found->second->on_request(verb, std::move(request));
  } else if (stopped_) {
    request->fail({rpc::ErrorKind::kPeerLost, stopped_->what()});
  } else {
    request->fail({rpc::ErrorKind::kNoSuchFunction, fmt::format("the peer has no {}", name)});
  }
}

void ServiceRouter::on_abandoned(std::size_t count) {
  functions_->on_abandoned(count);
  const std::scoped_lock lock(mutex_);
  for (const auto& [name, resident] : residents_) resident->on_abandoned();
}

}  // namespace oxcart
