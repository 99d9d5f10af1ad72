"""Running programs: engines, workers, transports, fusion and CUDA graphs."""
