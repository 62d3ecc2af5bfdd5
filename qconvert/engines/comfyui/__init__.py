"""ComfyUI: its rules."""
