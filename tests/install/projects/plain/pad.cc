#include <ATen/ops/ones.h>
#include <oxcart/batching/padding.h>

#include <iostream>

int main() { std::cout << oxcart::pad({at::ones({1}), at::ones({3})}).data.sizes() << '\n'; }
