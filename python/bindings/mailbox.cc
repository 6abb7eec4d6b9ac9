#include "mailbox.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/eventfd.h>

#include <memory>
#include <utility>

#include "bindings.h"

namespace oxcart::python {

Mailbox::Mailbox()
    : event_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd", Fd::InChild::kKept) {}

void Mailbox::post(std::uint64_t ticket) {
  const Lock lock(mutex_);
  if (tickets_.empty()) eventfd_write(event_.get(), 1);
  tickets_.push_back(ticket);
}

std::vector<std::uint64_t> Mailbox::take() {
  const Lock lock(mutex_);
  eventfd_t count = 0;
  eventfd_read(event_.get(), &count);
  return std::exchange(tickets_, {});
}

void bind_mailbox(pybind11::module_& module) {
  pybind11::class_<Mailbox, std::shared_ptr<Mailbox>>(module, "Mailbox")
      .def(pybind11::init())
      .def("fileno", &Mailbox::fileno)
      .def("post", &Mailbox::post)
      .def("take", &Mailbox::take);
}

}  // namespace oxcart::python
