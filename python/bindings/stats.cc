#include "stats.h"

#include "oxcart/inspection.h"
#include "unflatten.h"

namespace oxcart::python {

pybind11::dict to_dict(const std::string& name, const PeerStats& stats) {
  return unflatten(stats_tree(name, stats));
}

}  // namespace oxcart::python
