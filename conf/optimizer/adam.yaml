# torch.optim.Adam. Takes optimizer.args.
name: adam
