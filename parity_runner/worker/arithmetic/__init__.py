"""Other arithmetic than torch's own: wider, jittered or rounded. Each kind is an `Arithmetic`."""
