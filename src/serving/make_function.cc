#include "serving/make_function.h"

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

#include "serving/generator_function.h"
#include "serving/steps_function.h"

namespace oxcart {

std::shared_ptr<Function> make_function(Definition definition, const FunctionHost& host) {
  const FunctionOptions& options = definition.options;
  const auto refusal = [&](std::string_view why) {
    return std::invalid_argument(fmt::format("'{}' {}", definition.name, why));
  };
  if (const auto make = options.make_function) return make(std::move(definition), host);
  if (options.steps) {
    if (!options.batch) throw refusal("is a Steps, so it needs a batch, such as Batching(64)");
    if (options.state)
      throw refusal("is a Steps, whose start makes its state, so it takes no State");
    return std::make_shared<StepsFunction>(std::move(definition), host);
  }
  if (options.batch || options.state) {
    if (options.yields == Yields::kYes) {
      throw refusal(
          "is a generator, so it takes no batch or State. For streams that share batches, use "
          "Steps");
    }
    definition.options.yields = Yields::kNo;
  }
  if (options.batch) return std::make_shared<BatchedFunction>(std::move(definition), host);
  if (options.yields == Yields::kNo)
    return std::make_shared<PlainFunction>(std::move(definition), host);
  return std::make_shared<GeneratorFunction>(std::move(definition), host);
}

}  // namespace oxcart
