"""The `oxcart` command."""
