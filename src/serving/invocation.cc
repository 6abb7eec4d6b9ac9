#include "oxcart/invocation.h"

#include <c10/util/Exception.h>
#include <c10/util/Type.h>

#include <typeinfo>
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {

rpc::Error remote_error(const std::exception& thrown) {
  if (const auto* of_torch = dynamic_cast<const c10::Error*>(&thrown)) {
    return rpc::Error::remote("RuntimeError", of_torch->what_without_backtrace(), {});
  }
  return rpc::Error::remote(c10::demangle(typeid(thrown).name()), thrown.what(), {});
}

rpc::Error current_error(bool may_have_run) {
  try {
    throw;
  } catch (const EncodeError& error) {
    return {rpc::ErrorKind::kEncode, error.what(), may_have_run};
  } catch (const BatchError& error) {
    return {rpc::ErrorKind::kBatch, error.what(), may_have_run};
  } catch (const std::exception& error) {
    return remote_error(error);
  } catch (...) {
    return rpc::Error::remote("unknown", "an exception that is no std::exception", {});
  }
}

}  // namespace oxcart
