# Drawn from the seed.
source: random
