"""Draw the README's picture: a real run's output, as SVG.

python -m tools.readme_picture MODEL docs/summary.svg
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

from benchmarks.timing import QCONVERT

WIDTH = 118


def main(model: Path, picture: Path) -> None:
    words = ["quantize", f"{model.name}/", "--scheme", "fp8-token"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, model.name).symlink_to(model.resolve())
        environment = os.environ | {"FORCE_COLOR": "1", "COLUMNS": str(WIDTH)}
        shown = subprocess.check_output([*QCONVERT, *words], cwd=folder, env=environment, text=True)
    console = Console(record=True, width=WIDTH, highlight=False)
    console.print(f"$ qconvert {' '.join(words)}", style="bold")
    console.print(Text.from_ansi(shown.rstrip()))
    svg = console.export_svg(title="qconvert")
    # Without rich's web font, so that the picture fetches nothing.
    picture.write_text(svg[: svg.index("@font-face")] + svg[svg.index(".terminal-", svg.rindex("@font-face")) :])


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
