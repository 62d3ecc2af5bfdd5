"""What a training run leaves beside a model."""

import re

_FOLDER = r"checkpoint-\d+|tmp-checkpoint-\d+|global_step\d+|runs|wandb|mlruns|tensorboard|lightning_logs"
_FILE = (
    r"trainer_state\.json|training_args\.bin|(?:optimizer|scheduler|rng_state)(?:[-_][\w-]*)?\.(?:pth?|bin|safetensors)"
    r"|scaler\.pt|random_states_\d+\.pkl|events\.out\.tfevents\..*|zero_to_fp32\.py|latest"
)
_LEFTOVER = re.compile(rf"(?:{_FOLDER})/.*|{_FILE}", re.DOTALL)


def is_leftover(file: str) -> bool:
    """Returns whether a path is a trainer's state or log, or lies in a folder of them."""
    return _LEFTOVER.fullmatch(file) is not None
