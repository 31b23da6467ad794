# A limit on the largest end-to-end difference.
policy: absolute
atol: 1e-2
