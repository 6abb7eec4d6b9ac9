#include "oxcart/rpc/request.h"

#include <stdexcept>

#include "link/link.h"
#include "oxcart/rpc/recycling.h"

namespace oxcart::rpc {

Request::~Request() {
  if (flow_ && !answered_) {
    fail(Error(ErrorKind::kOther, "the server dropped the call without an answer", true));
  }
}

// NOLINTNEXTLINE(misc-new-delete-overloads)
void* Request::operator new(std::size_t size) { return take_recycled(size); }
void Request::operator delete(void* memory, std::size_t size) { recycle(memory, size); }

const std::string& Request::caller() const { return link_->name(); }

Request::Status Request::why_unwanted() const {
  return abandoned_.load() ? link_->why_abandoned(*this) : Status::kExpired;
}

bool Request::reply(const Payload& payload, TimePoint now) {
  if (answered_) return true;
  const bool fits = link_->reply(*this, payload, now);
  answered_ = true;
  return fits;
}

void Request::send_item(const Payload& payload, TimePoint now) {
  if (!item_flow_ || item_flow_->is_paused())
    throw std::logic_error("the call has no room for an item");
  if (!answered_) answered_ = !link_->send_item(*this, payload, now);
}

void Request::fail(const Error& error) {
  if (answered_) return;
  link_->fail(*this, error);
  answered_ = true;
}

// A caller that has cancelled or gone never reads this.
void Request::drop() {
  fail(Error(ErrorKind::kTimeout, "the call timed out waiting in the server's queue"));
}

}  // namespace oxcart::rpc
