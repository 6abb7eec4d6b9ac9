#pragma once

namespace oxcart {

/// Makes one visitor of several lambdas.
template <typename... Lambdas>
struct Cases : Lambdas... {
  using Lambdas::operator()...;
};

template <typename... Lambdas>
Cases(Lambdas...) -> Cases<Lambdas...>;

}  // namespace oxcart
