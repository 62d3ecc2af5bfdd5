"""The model card on its way through a conversion: cleaned when the output is planned, and completed when it passes."""

from dataclasses import replace

from qconvert.checkpoint.hub_ids import is_hub_id
from qconvert.checkpoint.side_files import CARD_FILE
from qconvert.errors import InputError
from qconvert.io.json_documents import Json
from qconvert.options import WriteOptions
from qconvert.output.staging import Stage
from qconvert.plan.conversion import Conversion


def plan_card(conversion: Conversion, base_model: str | None) -> Conversion:
    """Returns the conversion with the card, less its local paths, among its documents.

    `base_model` is the value of `--card`. The card's claims and figures wait for the record.
    """
    source = conversion.source
    content = conversion.card
    if base_model is not None and (not is_hub_id(base_model) or source.is_file):
        raise InputError(
            f"--card is {base_model!r}. It takes the base model's org/name, and needs a folder as the source."
        )
    if base_model is None and content is None:
        return conversion
    from qconvert.report.card.model_card import check_card, public_card

    if base_model is not None:
        check_card(content or b"", source.origin.label(CARD_FILE))
    local_paths = map(str, conversion.inputs)
    card = public_card(content or b"", local_paths, bool(source.origin.revision))
    return replace(conversion, documents={**conversion.documents, CARD_FILE: card})


def stage_card(conversion: Conversion, record: Json, stage: Stage, options: WriteOptions) -> None:
    """Writes the card into the stage, as the record now describes the model. Notes a change that was not asked for."""
    from qconvert.report.card.model_card import updated_card

    base_model = options.get("card")
    repository = options.get("push_to_hub")
    class_name = conversion.plans[0].model.class_name
    card = updated_card(conversion.documents[CARD_FILE], base_model, record, repository, class_name)
    stage.add(CARD_FILE, [card])
    if base_model is not None:
        return
    source_card = replace(conversion, documents={}).card
    if card != source_card:
        record["notes"].append(f"{CARD_FILE} is rewritten, without its local paths or claims that no longer hold.")
