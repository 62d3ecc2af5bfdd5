"""Reading a checkpoint from the Hugging Face Hub, by byte ranges."""
