"""Future queries, a decoder and a frozen DINO target: imagine the next second in feature space."""
