"""Running a model that is larger than the GPU: the memory plan, the expert cache and the experts' home in RAM."""
