#include "oxcart/batching/batcher.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "bindings.h"
#include "fast_methods.h"
#include "flatten.h"
#include "gil.h"
#include "mailbox.h"
#include "options.h"
#include "oxcart/rpc/error.h"
#include "unflatten.h"

namespace oxcart::python {
namespace {

// Repeats `attempt(until)` without the GIL until it is true or `deadline` passes, and lets signal
// handlers run in between.
template <typename Attempt>
void retry_until(rpc::TimePoint deadline, const Attempt& attempt) {
  constexpr auto kSignalsEvery = std::chrono::milliseconds(100);
  const NoGil released;
  if (attempt(rpc::TimePoint())) return;  // Most need neither a wait nor the time.
  for (;;) {
    const rpc::TimePoint until = std::min(deadline, rpc::Clock::now() + kSignalsEvery);
    if (attempt(until) || until == deadline) return;
    check_signals();
  }
}

std::shared_ptr<Batcher> make_batcher(std::int64_t size, std::int64_t dim, py::handle values,
                                      std::optional<std::size_t> capacity, py::handle pad,
                                      py::handle device, std::optional<std::int64_t> max_cost) {
  return std::make_shared<Batcher>(BatcherOptions{.size = size,
                                                  .dim = dim,
                                                  .values = read_values(values),
                                                  .capacity = capacity,
                                                  .pad = read_pads(pad),
                                                  .device = read_device(device).value(),
                                                  .max_cost = max_cost});
}

template <JoinMode Mode>
py::object add(py::handle self, const CallArguments& arguments) {
  auto& batcher = instance_of<Batcher>(self);
  const Flattened item =
      flatten(arguments.only(Mode == JoinMode::kStack ? "stack" : "cat", "tree"), {});
  retry_until(rpc::kNever,
              [&](rpc::TimePoint until) { return batcher.add(item.tree, Mode, until); });
  return py::none();
}

// A tuple of the batch, since a batch may be None. It is empty if no batch came.
py::tuple take(Batcher& batcher, py::handle timeout, bool as_numpy) {
  std::optional<Tree> batch;
  retry_until(read_deadline(timeout), [&](rpc::TimePoint until) {
    batch = batcher.get(until);
    return batch || batcher.exhausted();
  });
  if (!batch) return py::tuple();
  return py::make_tuple(unflatten(*batch, as_numpy ? Arrays::kNumpy : Arrays::kTensors));
}

std::uint64_t notify(Batcher& batcher, std::shared_ptr<Mailbox> mailbox, std::uint64_t ticket) {
  return batcher.when_ready([mailbox = std::move(mailbox), ticket] { mailbox->post(ticket); });
}

}  // namespace

void bind_batcher(py::module_& module) {
  // Even a look at the batcher can wait for another thread's copy.
  const py::call_guard<NoGil> released;
  py::class_<Batcher, std::shared_ptr<Batcher>> batcher(module, "Batcher");
  def_fast<add<JoinMode::kStack>>(
      batcher, "stack",
      "stack($self, /, tree)\n--\n\n"
      "Copies one item in, on a new dim. Waits while the capacity is reached.");
  def_fast<add<JoinMode::kCat>>(
      batcher, "cat",
      "cat($self, /, tree)\n--\n\nCopies an item's rows in. What overflows starts the next batch.");
  batcher.def(py::init(&make_batcher))
      .def("flush", &Batcher::flush, released, "Finishes a partial batch, if there is one.")
      .def("_close", &Batcher::close, released)
      .def("empty", &Batcher::empty, released, "Whether no finished batch is unread.")
      .def("__len__", &Batcher::size, released)
      .def("_exhausted", &Batcher::exhausted, released)
      .def("_take", &take)
      .def("_notify", &notify, released)
      .def("_forget", &Batcher::remove_callback, released);
}

}  // namespace oxcart::python
