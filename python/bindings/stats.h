#pragma once

#include <pybind11/pybind11.h>

#include "oxcart/stats.h"

namespace oxcart::python {

pybind11::dict to_dict(const std::string& name, const PeerStats& stats);

}  // namespace oxcart::python
