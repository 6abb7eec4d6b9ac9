#include "package.h"

namespace oxcart::python {
namespace {

Package loaded;

py::handle find(const char* module, const char* name) {
  return py::object(py::module_::import(module).attr(name)).release();
}

}  // namespace

void load_package() {
  loaded = {
      .check_integer = find("oxcart._checks", "integer"),
      .check_mask = find("oxcart._checks", "mask"),
      .make_error = find("oxcart._errors", "make_error"),
      .describe_error = find("oxcart._errors", "describe_error"),
      .each_type = find("oxcart._trees.containers", "Each"),
      .same_type = find("oxcart._trees.containers", "Same"),
      .batch_size_type = find("oxcart._trees.containers", "BatchSize"),
      .open_container = find("oxcart._trees.containers", "open_container"),
      .build_container = find("oxcart._trees.containers", "build_container"),
      .open_any_container = find("oxcart._trees.containers", "open_any_container"),
      .build_any_container = find("oxcart._trees.containers", "build_any_container"),
      .open_value = find("oxcart._trees.values", "open_value"),
      .build_value = find("oxcart._trees.values", "build_value"),
      .describe_dtype = find("oxcart._trees.arrays", "describe_dtype"),
      .parse_dtype = find("oxcart._trees.arrays", "parse_dtype"),
      .as_numpy = find("oxcart._trees.arrays", "as_numpy"),
      .imported_torch = find("oxcart._optional", "imported_torch"),
      .has_torch = find("oxcart._optional", "has_torch"),
      .load_tensor_support = find("oxcart._optional", "load_tensor_support"),
      .start_handler = find("oxcart._calls.handler_modes", "start_handler"),
      .enlist_thread = find("oxcart._exit", "enlist_thread"),
      .install_import_hook = find("oxcart._import_hook", "install"),
      .ordered_dict_type = find("collections", "OrderedDict"),
      .mapping_type = find("collections.abc", "Mapping"),
      .ndarray_type = find("numpy", "ndarray"),
      .memmap_type = find("numpy", "memmap"),
      .numpy_scalar_type = find("numpy", "generic"),
      .pickle_dumps = find("cloudpickle", "dumps"),
      .pickle_loads = find("pickle", "loads"),
      .modules = find("sys", "modules"),
      .torch_name = checked(PyUnicode_InternFromString("torch")).release(),
  };
}

const Package& package() { return loaded; }

}  // namespace oxcart::python
