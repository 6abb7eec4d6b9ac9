#include "oxcart/rpc/bound_link.h"

#include <fmt/format.h>

#include "link/link.h"
#include "oxcart/rpc/recycling.h"

namespace oxcart::rpc {
namespace {

std::shared_ptr<CallState> call_on(const std::shared_ptr<Link>& link) {
  auto call = make_recycled<CallState>();
  call->destination = link;
  return call;
}

}  // namespace

BoundLink::BoundLink(const Future& call)
    : link_(std::dynamic_pointer_cast<Link>(call.call_->whereabouts().first)),
      life_(link_ ? link_->life() : 0),
      has_opened_(call.done() && call.error() == nullptr) {}

const std::string& BoundLink::peer() const { return link_->name(); }

Future BoundLink::submit(std::string_view function, const Payload& payload, Duration timeout,
                         Interrupt interrupt, std::int32_t priority,
                         std::shared_ptr<SessionCalls> calls, bool runs_handler) const {
  NodeState& node = link_->node_state();
  node.check_not_inherited();
  auto submission = Destination::Submission::of(function, payload, timeout, interrupt, priority,
                                                CallMode::kInSession);
  submission.life = life_;
  submission.terms.runs_handler = runs_handler;
  std::shared_ptr<CallState> call = call_on(link_);
  call->session = std::move(calls);
  call->observation = node.observer.observe(function);
  if (life_ == 0 || !link_->submit(submission, call)) {
    throw Error(
        ErrorKind::kSessionLost,
        fmt::format("the session of '{}' is lost: the link to '{}' has ended", function, peer()));
  }
  return Future(std::move(call));
}

void BoundLink::close(std::string_view function, const Payload& payload,
                      std::int32_t priority) const {
  if (life_ == 0 || link_->node_state().inherited()) return;
  auto submission = Destination::Submission::of(function, payload, Duration::max(), nullptr,
                                                priority, CallMode::kInSession);
  submission.life = life_;
  submission.terms.runs_handler = false;
  link_->close_session(submission, call_on(link_), has_opened_);
}

}  // namespace oxcart::rpc
