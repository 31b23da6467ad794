"""Finding a side's device, and setting torch's switches for it."""
