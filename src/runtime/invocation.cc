#include "oxcart/invocation.h"

#include <cxxabi.h>

#include <cstdlib>
#include <typeinfo>

#include "oxcart/tree/detail/framework.h"

namespace oxcart {
namespace {

std::string type_name_of(const std::exception& thrown) {
  const char* const mangled = typeid(thrown).name();
  const std::unique_ptr<char, void (*)(void*)> name(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), std::free);
  return name ? name.get() : mangled;
}

}  // namespace

rpc::Error remote_error(const std::exception& thrown) {
  if (const auto message = Framework::current().message_of(thrown)) {
    return rpc::Error::remote("RuntimeError", *message, {});
  }
  return rpc::Error::remote(type_name_of(thrown), thrown.what(), {});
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
