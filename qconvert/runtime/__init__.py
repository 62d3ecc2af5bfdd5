"""Running a plan: tiles, workers and Ray. `inference` runs whole models."""
