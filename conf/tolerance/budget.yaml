# For a language model that loses digits on purpose: a limit on the mean KL divergence for each token, in nats.
policy: budget
max_kl: 1e-3
