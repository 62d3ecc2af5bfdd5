"""What a checkpoint consists of: its shards, index, config, side files and components."""
