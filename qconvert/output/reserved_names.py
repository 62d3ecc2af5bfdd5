"""File names that have a special meaning in an output folder."""

STAGE_SUFFIX = ".qconvert-partial"  # ends the name of a stage, or is the whole name of one inside the output
LOST_AND_FOUND = "lost+found"  # a fresh volume holds this folder
CONFIGS = ("config.json", "params.json", "model_index.json")  # what a loader opens first
