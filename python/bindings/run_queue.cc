#include "run_queue.h"

#include <pybind11/pybind11.h>

#include <algorithm>
#include <chrono>
#include <memory>
#include <utility>

#include "bindings.h"
#include "gil.h"

namespace oxcart::python {
namespace {

constexpr std::uint64_t kLongestLead = 32;
// A loop that has started nothing for this long is idle or blocked, and gets one call at a time.
constexpr Duration kQuickWithin = std::chrono::milliseconds(2);

}  // namespace

void RunQueue::push(Work work, Wait wait) {
  Lock lock(mutex_);
  if (is_closed_) return;
  if (waiting_.empty()) mailbox_->post(0);
  waiting_.push_back(std::move(work));
  const std::uint64_t own = ++pushed_;
  if (Clock::now() - last_start_ > kQuickWithin) lead_ = 1;
  if (wait == Wait::kNever) return;
  started_more_.wait(lock, [&]() OXCART_REQUIRES(mutex_) {
    return is_closed_ || own < started_ + (wait == Wait::kIfFarAhead ? lead_ : 1);
  });
}

std::uint64_t RunQueue::deliver() {
  Lock lock(mutex_);
  mailbox_->take();
  const std::vector<Work> taken = std::exchange(waiting_, {});
  const std::uint64_t delivered = pushed_;
  lock.unlock();
  for (const Work& work : taken) {
    try {
      work();
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("starting a handler");
    }
  }
  return delivered;
}

void RunQueue::note_started(std::uint64_t delivered) {
  const TimePoint now = Clock::now();
  const Lock lock(mutex_);
  const bool was_quick = now - std::exchange(last_start_, now) <= kQuickWithin;
  const std::uint64_t wanted = 2 * (pushed_ - std::exchange(started_, delivered));
  lead_ = was_quick ? std::clamp<std::uint64_t>(wanted, 1, kLongestLead) : 1;
  started_more_.notify_all();
}

void RunQueue::close() {
  const NoGil released;
  std::vector<Work> dropped;
  const Lock lock(mutex_);
  is_closed_ = true;
  dropped.swap(waiting_);
  started_more_.notify_all();
}

void RunQueue::note_loop_ended() {
  close();  // From here on, `push` leaves the mailbox alone.
  mailbox_.reset();
}

void bind_run_queue(py::module_& module) {
  py::class_<RunQueue, std::shared_ptr<RunQueue>>(module, "RunQueue")
      .def(py::init())
      .def("fileno", &RunQueue::fileno)
      .def("deliver", &RunQueue::deliver)
      .def("note_started", &RunQueue::note_started)
      .def("close", &RunQueue::close)
      .def("note_loop_ended", &RunQueue::note_loop_ended);
}

}  // namespace oxcart::python
