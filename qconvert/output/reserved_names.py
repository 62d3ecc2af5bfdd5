"""File names that have a special meaning in an output folder."""

STAGE_SUFFIX = ".qconvert-partial"  # ends the name of a stage, or is the whole name of one inside the output
# A fresh volume holds the first of these folders on Linux, and the others on macOS.
VOLUME_FOLDERS = ("lost+found", ".fseventsd", ".Spotlight-V100", ".Trashes", ".TemporaryItems")
CONFIGS = ("config.json", "params.json", "model_index.json")  # what a loader opens first
