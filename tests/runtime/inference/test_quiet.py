import logging
import sys
import warnings

from tqdm import tqdm

from qconvert.runtime.inference.quiet import audible, silenced


def test_logs_warnings_and_bars_are_kept_off_the_screen_and_progress_is_not(capsys, recwarn):
    logger = logging.Logger("library")
    logger.addHandler(logging.StreamHandler())
    progress = audible(lambda: print("progress", file=sys.stderr))
    with silenced():
        logger.error("a log")
        warnings.warn("a warning", stacklevel=1)
        print(*tqdm(range(2)))
        progress()
    assert capsys.readouterr() == ("", "progress\n") and not recwarn


def test_a_library_that_was_imported_meanwhile_can_log_afterwards(capsys):
    logger = logging.Logger("library")
    with silenced():
        logger.addHandler(logging.StreamHandler())
    logger.error("later")
    assert capsys.readouterr().err == "later\n"
