#include "mailbox.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <memory>
#include <system_error>
#include <utility>

#include "bindings.h"

namespace oxcart::python {

Mailbox::Mailbox() : bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (bell_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
}

Mailbox::~Mailbox() { close(bell_); }

void Mailbox::post(std::uint64_t ticket) {
  const std::scoped_lock lock(mutex_);
  if (tickets_.empty()) eventfd_write(bell_, 1);
  tickets_.push_back(ticket);
}

std::vector<std::uint64_t> Mailbox::take() {
  const std::scoped_lock lock(mutex_);
  eventfd_t rings = 0;
  eventfd_read(bell_, &rings);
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
