"""Datasets in HDF5 files: ACT and ALOHA, robomimic and MimicGen, LIBERO and EgoDex."""
