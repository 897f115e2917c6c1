"""From windows to token ids and back: our budgeted codec, and FAST's."""
