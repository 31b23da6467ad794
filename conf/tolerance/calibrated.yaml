# Each tensor is allowed the error that rounding explains. Nothing to tune.
policy: calibrated
