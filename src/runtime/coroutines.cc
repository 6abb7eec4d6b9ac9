#include "runtime/coroutines.h"

#include <algorithm>
#include <utility>

#include "oxcart/base/scope_exit.h"
#include "oxcart/rpc/error.h"

namespace oxcart {
namespace {

thread_local Coroutines* current_coroutines = nullptr;

[[noreturn]] void throw_peer_destroyed() {
  throw rpc::Error(rpc::ErrorKind::kCancelled, "the peer of this coroutine has been destroyed",
                   true);
}

}  // namespace

Coroutines::Scope::Scope(Coroutines* owner) : outer_(std::exchange(current_coroutines, owner)) {}

Coroutines::Scope::~Scope() { current_coroutines = outer_; }

Coroutines* Coroutines::current() { return current_coroutines; }

void Coroutines::enter() {
  const Lock lock(mutex_);
  running_.push_back(std::this_thread::get_id());
}

void Coroutines::leave() {
  const Lock lock(mutex_);
  running_.erase(std::ranges::find(running_, std::this_thread::get_id()));
  has_left_.notify_all();
}

void Coroutines::check_not_cancelled() {
  const Lock lock(mutex_);
  if (is_cancelled_) throw_peer_destroyed();
}

std::function<void()> Coroutines::suspend(std::coroutine_handle<> waiter) {
  const Lock lock(mutex_);
  if (is_cancelled_) throw_peer_destroyed();
  suspended_.emplace(next_id_, waiter);
  return [self = shared_from_this(), id = next_id_++] { self->resume(id); };
}

void Coroutines::resume(std::uint64_t id) {
  Lock lock(mutex_);
  const auto found = suspended_.extract(id);
  if (!found) return;
  running_.push_back(std::this_thread::get_id());
  lock.unlock();
  const ScopeExit leaving([this] { leave(); });
  found.mapped().resume();
}

void Coroutines::cancel_all() {
  const auto is_here = [](std::thread::id thread) { return thread == std::this_thread::get_id(); };
  Lock lock(mutex_);
  is_cancelled_ = true;
  for (;;) {
    has_left_.wait(
        lock, [&]() OXCART_REQUIRES(mutex_) { return std::ranges::all_of(running_, is_here); });
    if (suspended_.empty()) return;
    const std::uint64_t id = suspended_.begin()->first;
    lock.unlock();
    try {
      resume(id);
    } catch (...) {  // NOLINT(bugprone-empty-catch)
      // A coroutine of the host's own type may let its error through, and nobody is left to tell.
    }
    lock.lock();
  }
}

}  // namespace oxcart
