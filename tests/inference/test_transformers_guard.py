"""What surrounds every use of transformers."""

import warnings
from logging.handlers import BufferingHandler
from unittest.mock import Mock

from transformers.utils import logging

from qconvert.inference.transformers_guard import using_transformers


def test_the_library_is_quiet_while_it_runs_a_model_and_only_then(recwarn, monkeypatch):
    logger = logging.get_logger("transformers.models.some_model")
    handler = BufferingHandler(capacity=10)
    monkeypatch.setattr(logger, "handlers", [handler])
    earlier_verbosity = logging.get_verbosity()
    logging.set_verbosity_warning()
    with using_transformers(Mock(), None):
        logger.warning("falling back to the reference implementation")
        warnings.warn("this argument is deprecated", FutureWarning, stacklevel=1)
    logger.warning("afterwards")
    logging.set_verbosity(earlier_verbosity)
    assert [record.getMessage() for record in handler.buffer] == ["afterwards"]
    assert not recwarn
