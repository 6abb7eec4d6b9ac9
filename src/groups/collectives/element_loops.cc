#include "groups/collectives/element_loops.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <complex>
#include <concepts>
#include <limits>
#include <stdexcept>
#include <type_traits>

#include "oxcart/tree/detail/elements.h"

namespace oxcart::loops {
namespace {

// At -O2, GCC vectorises only a loop that needs no check for overlap and leaves no remainder.
constexpr std::int64_t kBlock = 32;

template <typename T>
concept Half = std::same_as<T, Float16> || std::same_as<T, BFloat16>;
template <typename T>
concept Float = std::floating_point<T> || Half<T>;
template <typename T>
concept Complex = requires(const T& number) { number.imag(); };

// A bool is read as a byte, since NumPy's may hold any.
template <typename T>
using Stored = std::conditional_t<std::same_as<T, bool>, std::uint8_t, T>;
// The type in which an element is computed.
template <typename T>
using Computed = std::conditional_t<Half<T>, float, T>;

template <typename T>
T* data_as(const Array& array) {
  return reinterpret_cast<T*>(array.data);
}

template <typename T>
std::int64_t count_as(const Array& array) {
  return static_cast<std::int64_t>(array.nbytes() / sizeof(T));
}

template <typename Target, typename Source, typename Update>
[[gnu::always_inline]] inline void update_in_blocks(Target* __restrict target,
                                                    const Source* __restrict source,
                                                    std::int64_t count, Update update) {
  std::int64_t start = 0;
  for (; start + kBlock <= count; start += kBlock) {
    for (std::int64_t i = 0; i < kBlock; ++i) {
      target[start + i] = Target(update(target[start + i], source[start + i]));
    }
  }
  for (; start < count; ++start) target[start] = Target(update(target[start], source[start]));
}

#ifdef __x86_64__
// Other loops wait for memory, but those over 16-bit floats for their conversions. Every processor
// with AVX2 has F16C too.
template <typename Target, typename Source, typename Update>
[[gnu::target("avx2,f16c"), gnu::flatten]] void update_with_avx2(Target* __restrict target,
                                                                 const Source* __restrict source,
                                                                 std::int64_t count,
                                                                 Update update) {
  constexpr bool kIsFromFloat16 = std::same_as<Source, Float16>;
  constexpr bool kIsToFloat16 = std::same_as<Target, Float16>;
  std::int64_t start = 0;
  if constexpr (kIsFromFloat16 || kIsToFloat16) {
    // No compiler finds the instructions that convert eight float16s.
    for (; start + 8 <= count; start += 8) {
      std::array<Computed<Target>, 8> own;
      std::array<Computed<Source>, 8> other;
      if constexpr (kIsToFloat16) {
        const auto* const halves = reinterpret_cast<const __m128i*>(target + start);
        _mm256_storeu_ps(own.data(), _mm256_cvtph_ps(_mm_loadu_si128(halves)));
      } else {
        std::copy_n(target + start, 8, own.begin());
      }
      if constexpr (kIsFromFloat16) {
        const auto* const halves = reinterpret_cast<const __m128i*>(source + start);
        _mm256_storeu_ps(other.data(), _mm256_cvtph_ps(_mm_loadu_si128(halves)));
      } else {
        std::copy_n(source + start, 8, other.begin());
      }
      for (std::size_t i = 0; i < 8; ++i) own[i] = update(own[i], other[i]);
      if constexpr (kIsToFloat16) {
        _mm_storeu_si128(reinterpret_cast<__m128i*>(target + start),
                         _mm256_cvtps_ph(_mm256_loadu_ps(own.data()), _MM_FROUND_TO_NEAREST_INT));
      } else {
        std::ranges::copy(own, target + start);
      }
    }
  }
  update_in_blocks(target + start, source + start, count - start, update);
}
#endif

// Sets each element of the target to `update(itself, the source's)`, in their computed types.
template <typename Target, typename Source, typename Update>
void update_each(Target* target, const Source* source, std::int64_t count, Update update) {
#ifdef __x86_64__
  if constexpr (Half<Target> || Half<Source>) {
    if (__builtin_cpu_supports("avx2")) return update_with_avx2(target, source, count, update);
  }
#endif
  update_in_blocks(target, source, count, update);
}

template <typename T, typename Update>
void update_each(const Array& target, const Array& source, Update update) {
  update_each(data_as<T>(target), data_as<T>(source), count_as<T>(target), update);
}

template <typename T, typename Visit>
void visit_each(const Array& array, Visit visit) {
  T* const data = data_as<T>(array);
  const std::int64_t count = count_as<T>(array);
  std::int64_t start = 0;
  for (; start + kBlock <= count; start += kBlock) {
    for (std::int64_t i = 0; i < kBlock; ++i) visit(data[start + i]);
  }
  for (; start < count; ++start) visit(data[start]);
}

// Calls `visit` with a float or a double, whichever the array's elements or their parts are.
template <typename Visit>
void with_precision(const Array& array, double number, Visit visit) {
  using enum ElementType;
  const ElementType type = array.dtype.scalar;
  if (type == kFloat32 || type == kComplex64) return visit(static_cast<float>(number));
  if (type == kFloat64 || type == kComplex128) return visit(number);
  throw std::invalid_argument("cannot scale an array of " + array.dtype.name());
}

// The source has the target's dtype, or is of 16-bit floats where the target is of float32.
template <typename T, typename Update>
void update_from_floats(const Array& target, const Array& source, Update update) {
  if constexpr (std::same_as<T, float>) {
    const std::int64_t count = count_as<T>(target);
    if (source.dtype.scalar == ElementType::kFloat16) {
      return update_each(data_as<T>(target), data_as<Float16>(source), count, update);
    }
    if (source.dtype.scalar == ElementType::kBFloat16) {
      return update_each(data_as<T>(target), data_as<BFloat16>(source), count, update);
    }
  }
  update_each<T>(target, source, update);
}

using ConvertLoop = void (*)(const Array& target, const Array& source);

template <typename From, typename To>
void convert_each(const Array& target, const Array& source) {
  update_each(data_as<To>(target), data_as<Stored<From>>(source), count_as<To>(target),
              [](const auto& /*before*/, Computed<Stored<From>> element) {
                return static_cast<Computed<To>>(static_cast<Computed<From>>(element));
              });
}

template <typename From, typename To>
constexpr bool has_loop() {
  if (std::same_as<From, To>) return false;
  if (Float<From>) return Half<To> ? std::same_as<From, float> : Float<To>;
  if (!std::integral<From>) return false;
  if (std::same_as<Stored<From>, Stored<To>>) return true;  // Bools travel as bytes.
  constexpr auto kIsWide = []<typename T>(T) { return std::is_signed_v<T> && sizeof(T) >= 4; };
  return std::same_as<To, double> || (std::integral<To> && (kIsWide(From()) || kIsWide(To())));
}

// Null if there is none.
ConvertLoop convert_loop(ElementType from, ElementType to) {
  const auto is_plain = [](ElementType type) {
    const NumberKind kind = kind_of(type);
    return kind == NumberKind::kBool || is_integer(kind) ||
           (kind == NumberKind::kFloat && DType::of(type).itemsize > 1);
  };
  if (!is_plain(from) || !is_plain(to)) return nullptr;
  return dispatch(from, [to]<typename From>(std::type_identity<From>) {
    return dispatch(to, []<typename To>(std::type_identity<To>) -> ConvertLoop {
      if constexpr (has_loop<From, To>()) return convert_each<From, To>;
      return nullptr;
    });
  });
}

template <typename T>
void combine_each(const Array& target, const Array& source, ReduceOp op) {
  using Number = Computed<T>;
  // NOLINTBEGIN(misc-redundant-expression): only a NaN differs from itself.
  if (op == ReduceOp::kMin) {
    update_each<T>(target, source, [](Number own, Number other) {
      const Number kept = other < own ? other : own;
      return other != other ? other : kept;
    });
  } else if (op == ReduceOp::kMax) {
    update_each<T>(target, source, [](Number own, Number other) {
      const Number kept = other > own ? other : own;
      return other != other ? other : kept;
    });
    // NOLINTEND(misc-redundant-expression)
  } else if constexpr (std::integral<T>) {
    using Wrapping = std::make_unsigned_t<T>;
    update_each<Wrapping>(target, source, [](Wrapping own, Wrapping other) { return own + other; });
  } else {
    update_each<T>(target, source, [](Number own, Number other) { return own + other; });
  }
}

// Adding 1 to an exponent whose bits are all set, as only those of infinity and NaN are, carries
// into the sign.
template <typename T, typename Bits>
bool has_finite_exponents(const Array& array) {
  const auto exponent = std::bit_cast<Bits>(T(std::numeric_limits<float>::infinity()));
  const auto one = static_cast<Bits>(exponent & -exponent);
  Bits seen = 0;
  visit_each<const T>(array, [&](T element) {
    seen |= static_cast<Bits>((std::bit_cast<Bits>(element) & exponent) + one);
  });
  return std::countl_zero(seen) > 0;
}

}  // namespace

bool can_convert(ElementType from, ElementType to) { return convert_loop(from, to) != nullptr; }

void convert(const Array& target, const Array& source) {
  convert_loop(source.dtype.scalar, target.dtype.scalar)(target, source);
}

void round_to_odd(const Array& target, const Array& source) {
  update_each(data_as<float>(target), data_as<double>(source), count_as<float>(target),
              [](const float& /*before*/, double exact) {
                const auto nearest = static_cast<float>(exact);
                const bool is_above = std::abs(nearest) > std::abs(exact);
                const bool is_below = std::abs(nearest) < std::abs(exact);
                const std::uint32_t cut =
                    std::bit_cast<std::uint32_t>(nearest) - (is_above ? 1 : 0);
                return std::bit_cast<float>(cut | (is_above || is_below ? 1 : 0));
              });
}

void combine(const Array& target, const Array& source, ReduceOp op) {
  dispatch(target.dtype.scalar, [&]<typename T>(std::type_identity<T>) {
    if constexpr (Complex<T>) {
      throw std::invalid_argument("complex numbers are combined as pairs of real ones");
    } else {
      combine_each<Stored<T>>(target, source, op);
    }
  });
}

void assign(const Array& target, const Array& source, double factor) {
  with_precision(target, factor, [&]<typename T>(T rounded) {
    update_from_floats<T>(target, source,
                          [rounded](const T& /*before*/, T other) { return other * rounded; });
  });
}

void add(const Array& target, const Array& source, double factor) {
  with_precision(target, factor, [&]<typename T>(T rounded) {
    update_from_floats<T>(target, source,
                          [rounded](T own, T other) { return own + other * rounded; });
  });
}

void divide(const Array& target, double divisor) {
  with_precision(target, divisor, [&]<typename T>(T rounded) {
    if (kind_of(target.dtype.scalar) != NumberKind::kComplex) {
      return visit_each<T>(target, [rounded](T& own) { own /= rounded; });
    }
    // Earlier releases divide as torch does: by Smith's method, with a divisor of `rounded + 0i`.
    const T inverse = 1 / rounded;
    visit_each<std::complex<T>>(target, [inverse](std::complex<T>& own) {
      own = {(own.real() + own.imag() * 0) * inverse, (own.imag() - own.real() * 0) * inverse};
    });
  });
}

bool are_finite(const Array& array) {
  switch (array.dtype.scalar) {
    case ElementType::kFloat16:
    case ElementType::kComplex32:
      return has_finite_exponents<Float16, std::uint16_t>(array);
    case ElementType::kBFloat16:
    case ElementType::kBComplex32:
      return has_finite_exponents<BFloat16, std::uint16_t>(array);
    case ElementType::kFloat32:
    case ElementType::kComplex64:
      return has_finite_exponents<float, std::uint32_t>(array);
    case ElementType::kFloat64:
    case ElementType::kComplex128:
      return has_finite_exponents<double, std::uint64_t>(array);
    default:
      throw std::invalid_argument("cannot look for infinity in an array of " + array.dtype.name());
  }
}

}  // namespace oxcart::loops
