"""The CPU, CUDA and MPS behind one interface."""
