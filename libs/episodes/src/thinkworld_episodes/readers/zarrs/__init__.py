"""Datasets in Zarr groups: EgoVerse, and the replay buffers of Diffusion Policy and UMI."""
