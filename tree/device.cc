#include "oxcart/tree/device.h"

#include <charconv>
#include <stdexcept>

namespace oxcart {

ArrayDevice ArrayDevice::named(std::string_view name) {
  const std::string_view type = name.substr(0, name.find(':'));
  bool is_valid = type == "cpu" || type == "cuda";
  std::int8_t index = -1;
  if (type != name) {
    const char* const end = name.data() + name.size();
    const auto [stop, error] = std::from_chars(name.data() + type.size() + 1, end, index);
    is_valid = is_valid && error == std::errc() && stop == end && index >= 0;
  }
  if (!is_valid) {
    throw std::invalid_argument("device must be the CPU or a CUDA GPU, not " + std::string(name));
  }
  return {type == "cpu" ? ArrayDeviceType::kCpu : ArrayDeviceType::kCuda, index};
}

}  // namespace oxcart
