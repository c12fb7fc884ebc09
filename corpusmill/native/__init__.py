"""What compiled kernels are made with. Importing this package loads Numba, so import it late."""
