#include "runtime/peer_context.h"

#include <exception>
#include <optional>

namespace oxcart {

// The executor starts first, since the peer may stop a service as soon as it has one.
void PeerContext::add_service(const std::string& name,
                              const std::shared_ptr<BuiltinService>& service,
                              SerialExecutor& executor, SerialExecutor::Task on_alarm) const {
  executor.on_alarm(std::move(on_alarm));
  // This context is a member of the service, which the handler keeps alive.
  executor.on_error([this, name, service](const std::exception& error) {
    log(rpc::LogLevel::kError, "in the {}: {}", name, error.what());
  });
  try {
    executor.start();
    service_router->add(name, service);
  } catch (...) {
    executor.stop();
    executor.join();
    throw;
  }
}

void PeerContext::listen_towards(std::string_view neighbour) const {
  if (node->is_listening()) return;
  const std::optional<rpc::LinkStats> link = node->link(neighbour);
  if (!link) throw rpc::Error(rpc::ErrorKind::kPeerLost, fmt::format("'{}' was lost", neighbour));
  const std::string host = link->own_host.empty() ? "127.0.0.1" : link->own_host;
  node->listen(host.find(':') == std::string::npos ? fmt::format("{}:0", host)
                                                   : fmt::format("[{}]:0", host));
}

void when_done(const rpc::Future& call, SerialExecutor& executor,
               std::function<void(const rpc::Future&)> task) {
  call.on_done(executor.defer([call, task = std::move(task)] { task(call); }));
}

}  // namespace oxcart
