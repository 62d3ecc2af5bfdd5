"""mlx-lm, as the rest of qconvert asks about it. What its files hold, and under which names, is in layouts/mlx/."""

from collections.abc import Iterable
from pathlib import Path

from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import Engine, Verdict
from qconvert.engines.mlx import rules
from qconvert.io.json_documents import Json
from qconvert.layouts.common.conv1d import Conv1dForm
from qconvert.layouts.mlx.config_keys import additions
from qconvert.layouts.mlx.layout import NAME as MLX
from qconvert.models.model import Model
from qconvert.models.stacks import Stacking


class MlxLm(Engine):
    """It ran on MLX's CPU build, which has the same loader as a Mac's."""

    name = rules.NAME
    title = "mlx-lm"
    runner = Path(__file__).with_name("runner.py")
    model_rules = rules.MODEL_RULES
    layout = MLX
    conv1d_forms = dict.fromkeys([MLX], Conv1dForm.WEIGHT)

    def support(self, deployment: Deployment) -> Verdict:
        return rules.support(deployment)

    def further_objections(self, deployment: Deployment) -> Iterable[Verdict]:
        return rules.unfollowed_settings(deployment)

    def splits_unquantized_stacks(self, model: Model, layout: str, quantizes_experts: bool) -> bool:
        """It takes all of Granite's layers to be stored as the first is."""
        return layout == MLX and quantizes_experts and model.required_stacking is Stacking.GRANITE

    def source_settings(self, config: Json) -> Json:
        """The source gets the config keys without which mlx-lm would misread it."""
        return {"mlx_additions": additions(Model(config, {}))}
