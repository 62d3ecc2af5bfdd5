"""Where an output goes: staging, overwriting, resuming and uploading."""
