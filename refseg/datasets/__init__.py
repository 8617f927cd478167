"""Dataset readers, each for the directory layout of the official download."""
