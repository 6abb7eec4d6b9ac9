#include "runtime/background_error.h"

#include "oxcart/invocation.h"

namespace oxcart {

BackgroundError BackgroundError::current() {
  using enum rpc::ErrorKind;
  try {
    throw;
  } catch (const rpc::Error& error) {
    return {std::current_exception(), error, error.kind() == kAuth || error.kind() == kEncode};
  } catch (...) {
    const rpc::Error error = current_error(false);
    return {std::current_exception(),
            error.kind() == kRemote ? rpc::Error(kOther, error.what()) : error, true};
  }
}

rpc::Error timeout_error(const std::string& message, const std::optional<BackgroundError>& cause) {
  return {rpc::ErrorKind::kTimeout, cause ? message + ": " + cause->error.what() : message};
}

}  // namespace oxcart
