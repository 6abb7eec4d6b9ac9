#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "oxcart/detail/call.h"
#include "oxcart/future.h"
#include "oxcart/generator.h"
#include "oxcart/reply.h"

// Deduces what a C++ function takes and gives, and erases those types.

namespace oxcart::detail {

/// What a parameter's type says about calls and batches.
struct ParameterKind {
  bool is_optional;
  bool is_each;
  bool is_padded;
  bool is_tensor;
};

struct TypedHandler {
  std::vector<ParameterKind> parameters;
  std::function<void(TypedCall&)> body;
  bool yields;
};

template <typename T>
concept IsLead =
    std::same_as<std::remove_cvref_t<T>, Context> || kIsA<std::remove_cvref_t<T>, Reply>;

template <typename T>
T lead_of(TypedCall& call) {
  if constexpr (std::same_as<T, Context>) {
    return call.context();
  } else {
    return T(call.defer());
  }
}

/// `Leads` is the number of first parameters, 0 or 1, that are no arguments of the call.
template <std::size_t Leads, typename Result, typename... Parameters>
struct Invoker {
  using Values = std::tuple<std::remove_cvref_t<Parameters>...>;
  static constexpr bool kRepliesItself = (kIsA<std::remove_cvref_t<Parameters>, Reply> || ...);
  static_assert((std::size_t{0} + ... + IsLead<Parameters>) == Leads,
                "only a handler's first parameter can be a Context or a Reply");

  static std::vector<ParameterKind> kinds() {
    const std::vector<ParameterKind> all{{kIsA<std::remove_cvref_t<Parameters>, std::optional>,
                                          kIsA<std::remove_cvref_t<Parameters>, Each>,
                                          kIsPadded<std::remove_cvref_t<Parameters>>,
                                          kIsTensor<std::remove_cvref_t<Parameters>>}...};
    return {all.begin() + Leads, all.end()};
  }

  template <std::size_t I>
  static auto value(TypedCall& call) {
    using T = std::tuple_element_t<I, Values>;
    if constexpr (I < Leads) {
      return lead_of<T>(call);
    } else {
      return call.argument<T>(I - Leads);
    }
  }

  template <typename Function, std::size_t... I>
  static void run(const std::shared_ptr<Function>& function, TypedCall& call,
                  std::index_sequence<I...> /*indices*/) {
    Values values{value<I>(call)...};
    const auto invoke = [&function]([[maybe_unused]] Values& given) -> Result {
      return (*function)(std::forward<Parameters>(std::get<I>(given))...);
    };
    if constexpr (kIsA<Result, Future>) {
      // A coroutine refers to its lambda and its arguments until it ends.
      const auto kept = std::make_shared<std::pair<std::shared_ptr<Function>, Values>>(
          function, std::move(values));
      static_assert(!kRepliesItself, "a handler that returns a Future takes no Reply");
      call.reply_when_done(invoke(kept->second), kept);
    } else if constexpr (kIsA<Result, Generator>) {
      static_assert(!kRepliesItself, "a handler that returns a Generator takes no Reply");
      struct Running {
        std::shared_ptr<Function> function;
        Values values;
        std::optional<Result> generator{};  // It refers to both, so it goes first.
      };
      const auto running = std::make_shared<Running>(Running{function, std::move(values)});
      running->generator.emplace(invoke(running->values));
      call.stream([running] { return running->generator.value().next(); });
    } else if constexpr (kRepliesItself) {
      static_assert(std::is_void_v<Result>, "a handler that takes a Reply returns nothing");
      invoke(values);
    } else if constexpr (std::is_void_v<Result>) {
      invoke(values);
      call.reply();
    } else {
      call.reply(to_tree(invoke(values)));
    }
  }
};

template <typename... Parameters>
inline constexpr std::size_t kLeads = 0;
template <IsLead First, typename... Rest>
inline constexpr std::size_t kLeads<First, Rest...> = 1;

template <typename Function, typename Result, typename... Parameters>
TypedHandler erase_types(Function function,
                         std::type_identity<std::function<Result(Parameters...)>> /*signature*/) {
  using Typed = Invoker<kLeads<Parameters...>, Result, Parameters...>;
  return {Typed::kinds(),
          [held = std::make_shared<Function>(std::move(function))](TypedCall& call) {
            Typed::run(held, call, std::index_sequence_for<Parameters...>());
          },
          kIsA<Result, Generator>};
}

/// It has one signature, so it is neither generic nor overloaded.
template <typename Function>
concept HasSignature = requires(Function function) { std::function(std::move(function)); };

template <HasSignature Function>
TypedHandler typed_handler(Function function) {
  using Signature = decltype(std::function(std::move(function)));
  return detail::erase_types(std::move(function), std::type_identity<Signature>());
}

}  // namespace oxcart::detail
