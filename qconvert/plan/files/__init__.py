"""Planning an output's files: its shards, and what is copied beside them."""
