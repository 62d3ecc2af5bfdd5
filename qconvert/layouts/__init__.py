"""On-disk conventions, one file or folder an ecosystem. `registry` lists them."""
