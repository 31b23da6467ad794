# torch.testing.assert_close's rule; null takes its default for the dtype.
policy: assert_close
rtol: null
atol: null
