"""Opening what the user names: a checkpoint, an adapter, a text file or a calibration file."""
