"""Files as bytes: safetensors headers, JSON documents, positioned reads and writes, limits and system calls."""
