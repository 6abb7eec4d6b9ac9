// A C++ peer for test_cpp_peer.py. It dials its argument, and ends with its standard input.

#include <oxcart/oxcart.h>

#include <complex>
#include <iostream>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

namespace {

using oxcart::Tree;

struct Sample {
  at::Tensor data;
  std::optional<std::string> label;
  OXCART_FIELDS(data, label)
};

// Each is read into its C++ type, and written from it.
template <typename T>
void define_echo(oxcart::Peer& peer, const std::string& name) {
  peer.define(name, [](const T& x) { return x; }, {.names = {"x"}});
}

void define_echoes(oxcart::Peer& peer) {
  define_echo<Tree>(peer, "tree");
  define_echo<at::Tensor>(peer, "tensor");
  define_echo<std::vector<at::Tensor>>(peer, "tensors");
  define_echo<std::vector<double>>(peer, "floats");
  define_echo<std::vector<std::complex<double>>>(peer, "complex");
  define_echo<std::vector<std::string>>(peer, "strings");
  define_echo<std::vector<oxcart::Bytes>>(peer, "bytes");
  define_echo<std::tuple<bool, std::int8_t, std::uint64_t>>(peer, "numbers");
  define_echo<std::map<std::pair<int, std::string>, std::variant<int, std::string>>>(peer, "map");
  define_echo<Sample>(peer, "sample");
  define_echo<oxcart::Padded>(peer, "padded");
}

}  // namespace

int main(int /*argc*/, char** argv) {
  oxcart::Peer peer({.name = "cpp"});
  define_echoes(peer);
  peer.define("relay", [&peer](const oxcart::Context& context, const Tree& x) {
    return peer.submit(context.callers[0], "echo", oxcart::keyword("x", x));
  });
  peer.define("error_of", [&peer](const oxcart::Context& context, const std::string& function) {
    try {
      peer.call<void>(context.callers[0], function);
    } catch (const oxcart::Error& error) {
      return std::tuple(error.type_name(), std::string(error.what()), error.traceback());
    }
    throw std::logic_error("it succeeded");
  });
  peer.define("next_value", [&peer](const oxcart::Context& context, const std::string& topic) {
    const auto [version, sample] = peer.subscribe(context.callers[0], topic).wait<Sample>();
    return peer.publish(topic, Sample{sample.data.add(1), sample.label}, version);
  });
  peer.define("sum", [&peer](const std::string& name, const std::map<std::string, at::Tensor>& x) {
    oxcart::Group group(peer, name);
    group.wait(2);
    return group.all_reduce(x);
  });
  peer.connect(argv[1]);
  std::cin.ignore(std::numeric_limits<std::streamsize>::max());
}
