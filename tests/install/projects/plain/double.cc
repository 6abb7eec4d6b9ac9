#include <oxcart/oxcart.h>

#include <iostream>

int main() {
  oxcart::Peer server({.name = "server"});
  const auto twice = [](const oxcart::Array& rows) {
    std::vector<float> values = rows.to_vector<float>();
    for (float& value : values) value *= 2;
    return oxcart::Array::of(values, rows.sizes);
  };
  server.define("double", twice, {.batch = oxcart::Batching{.max_size = 4}});

  oxcart::Peer client;
  client.connect(server.listen());
  const auto row = oxcart::Array::of(std::vector<float>{1, 2, 3});
  const auto reply = client.call<std::vector<float>>("server", "double", row);
  std::cout << reply.at(0) << ' ' << reply.at(1) << ' ' << reply.at(2) << '\n';
}
