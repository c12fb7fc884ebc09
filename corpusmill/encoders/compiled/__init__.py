"""What the compiled engines share. Its modules load Numba, so import them late."""
