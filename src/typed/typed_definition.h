#pragma once

#include <memory>
#include <string>

#include "oxcart/definition.h"
#include "oxcart/detail/typed_handler.h"
#include "runtime/dispatcher.h"

namespace oxcart {

/// Throws `std::invalid_argument` if the options do not suit the handler.
Definition make_definition(std::string name, detail::TypedHandler handler, DefineOptions options,
                           const std::shared_ptr<Dispatcher>& dispatcher);
/// Makes a `Steps` of the definition of its start. It throws likewise.
void add_step(Definition& definition, detail::TypedHandler step, OnClose on_close,
              const std::shared_ptr<Dispatcher>& dispatcher);

}  // namespace oxcart
