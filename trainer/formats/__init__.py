"""The formats of token files. Preparing data and reading it both use them."""
