"""On-disk conventions, one file an ecosystem. `registry` lists them."""
