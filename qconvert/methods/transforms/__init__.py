"""The choices of `--transform`: smoothing and rotation, folded into ordinary weights before those are quantized.

`choosing.py` finds the transform, and `plan/steps/transform/` applies and stores it. This module imports no torch.
"""

AUTO = "auto"
NONE = "none"
SMOOTH = "smooth"
ROTATE = "rotate"
TRANSFORMS = (AUTO, NONE, SMOOTH, ROTATE)
