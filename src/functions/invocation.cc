#include "oxcart/invocation.h"

#include <c10/util/Exception.h>
#include <c10/util/Type.h>

#include <typeinfo>

namespace oxcart {

rpc::Error current_error(bool may_have_run) {
  try {
    throw;
  } catch (const EncodeError& error) {
    return {rpc::ErrorKind::kEncode, error.what(), may_have_run};
  } catch (const BatchError& error) {
    return {rpc::ErrorKind::kBatch, error.what(), may_have_run};
  } catch (const c10::Error& error) {
    return rpc::Error::remote("RuntimeError", error.what_without_backtrace(), {});
  } catch (const std::exception& error) {
    return rpc::Error::remote(c10::demangle(typeid(error).name()), error.what(), {});
  } catch (...) {
    return rpc::Error::remote("unknown", "an exception that is no std::exception", {});
  }
}

}  // namespace oxcart
