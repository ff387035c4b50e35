"""The CPU, CUDA and MPS behind one interface."""

from nbtrain.devices.cuda import cuda_started
from nbtrain.devices.reader import new_reader
from nbtrain.devices.selection import resolve, synchronize_all

__all__ = ["cuda_started", "new_reader", "resolve", "synchronize_all"]
