"""Running a plan: tiles, workers, conversion, checking and staging."""
