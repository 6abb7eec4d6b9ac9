#pragma once

#include <bit>
#include <cstdint>

// The floats of 16 and 8 bits. Like torch's, they convert through `float`, and round to the
// nearest, with ties to even.

namespace oxcart {

/// Which codes of a format are not finite numbers. With no infinity, an overflow gives NaN.
enum class SpecialCodes : std::uint8_t {
  kIeee,               ///< The largest exponent holds infinity and NaN.
  kNanIsAllOnes,       ///< Torch's suffix "fn".
  kNanIsNegativeZero,  ///< Torch's suffix "fnuz".
};

/// It has a sign if `Bits` has room for one.
template <typename Bits, int ExponentBits, int MantissaBits, int Bias, SpecialCodes Special>
class SmallFloat {
 public:
  SmallFloat() = default;
  explicit SmallFloat(float number) {
    const auto bits = std::bit_cast<std::uint32_t>(number);
    const std::uint32_t magnitude = bits & ~kFloatSign;
    std::uint32_t code = round(magnitude);
    code = pick(magnitude > kFloatInfinity, kQuietNan, pick(code > kLargest, kLargest + 1, code));
    const bool has_sign = Special != SpecialCodes::kNanIsNegativeZero || code != 0;
    bits_ = static_cast<Bits>(code | (has_sign ? (bits >> 31) * kSign : 0));
  }

  operator float() const {
    const std::uint32_t code = bits_ & (kSign - 1);
    std::uint32_t bits = (code << kDroppedBits) + kRebias;
    if constexpr (kRebias != 0) {
      const float subnormal =
          std::bit_cast<float>(kSubnormalBase + code) - std::bit_cast<float>(kSubnormalBase);
      bits = pick(code >> MantissaBits == 0, std::bit_cast<std::uint32_t>(subnormal), bits);
      const bool is_special =
          Special == SpecialCodes::kIeee ? code > kLargest : bits_ == kNan || code == kNan;
      bits |= pick(is_special, Special == SpecialCodes::kIeee ? kFloatInfinity : ~kFloatSign, 0);
    }
    return std::bit_cast<float>(bits | (bits_ / kSign) << 31);
  }

 private:
  static constexpr std::uint32_t kFloatSign = 0x80000000;
  static constexpr std::uint32_t kFloatInfinity = 0x7f800000;
  static constexpr std::uint32_t kSign = 1U << (ExponentBits + MantissaBits);
  static constexpr std::uint32_t kNan =
      kSign - (Special == SpecialCodes::kNanIsNegativeZero ? 0 : 1);
  static constexpr std::uint32_t kLargest =
      Special == SpecialCodes::kIeee ? kNan - (1U << MantissaBits) : kNan - 1;
  // The one NaN that torch makes, where a format has several.
  static constexpr std::uint32_t kQuietNan =
      sizeof(Bits) == 1 ? kNan : kNan >> (MantissaBits - 1) << (MantissaBits - 1);
  static constexpr int kDroppedBits = 23 - MantissaBits;
  static constexpr std::uint32_t kRebias = (127U - Bias) << 23;
  // The float whose last bit is worth this format's smallest subnormal.
  static constexpr std::uint32_t kSubnormalBase = kRebias + ((kDroppedBits + 1U) << 23);

  // It has no branch, so that loops over elements vectorise.
  static std::uint32_t pick(bool condition, std::uint32_t yes, std::uint32_t no) {
    return no ^ ((yes ^ no) & -static_cast<std::uint32_t>(condition));
  }

  // The code of a float's magnitude, as if the exponent had no upper bound.
  static std::uint32_t round(std::uint32_t magnitude) {
    const std::uint32_t half = (1U << (kDroppedBits - 1)) - 1 + (magnitude >> kDroppedBits & 1);
    const std::uint32_t normal = (magnitude - kRebias + half) >> kDroppedBits;
    if constexpr (kRebias == 0) return normal;
    const float sum = std::bit_cast<float>(magnitude) + std::bit_cast<float>(kSubnormalBase);
    return pick(magnitude < kRebias + (1U << 23),
                std::bit_cast<std::uint32_t>(sum) - kSubnormalBase, normal);
  }

  Bits bits_;
};

using Float16 = SmallFloat<std::uint16_t, 5, 10, 15, SpecialCodes::kIeee>;
using BFloat16 = SmallFloat<std::uint16_t, 8, 7, 127, SpecialCodes::kIeee>;

}  // namespace oxcart
