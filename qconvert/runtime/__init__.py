"""Running a plan: passes over the tiles of weights, on this machine's threads or on a Ray cluster."""
