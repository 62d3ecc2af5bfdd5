"""Planning: every output tensor, its place and its origin, from headers alone."""
